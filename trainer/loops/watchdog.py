"""Reports work that has stopped advancing, and where it stands."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

import jax
from ml_collections import ConfigDict

from ..backends import processes
from ..core import console


@contextlib.contextmanager
def watched(runtime: ConfigDict, doing: Callable[[], str]) -> Iterator[None]:
    """Any progress bar's advance counts as a sign of life."""
    done, worker, began = threading.Event(), threading.current_thread(), time.monotonic()

    def watch() -> None:
        reported = None
        while not done.wait(min(runtime.watchdog_seconds / 4, 10)):
            last = max(began, console.Progress.last_advance)
            if last != reported and time.monotonic() - last > runtime.watchdog_seconds:
                reported = last
                reason = (
                    f"{doing()} has made no progress for {runtime.watchdog_seconds:g} s "
                    f"in process {jax.process_index()} (--runtime.watchdog_seconds)."
                )
                print(f"Watchdog: {reason}\n{_stacks(worker)}", file=sys.stderr, flush=True)
                if runtime.watchdog_exits:
                    processes.leave(reason, 1)

    thread = threading.Thread(target=watch, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()  # Were it to free the arrays while Python exits, the process would abort.


def _stacks(worker: threading.Thread) -> str:
    frames = sys._current_frames()
    return "".join(
        f"Thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if (thread is worker or thread.name.startswith(("feed", "checkpoint")))
        and thread.ident in frames
    )
