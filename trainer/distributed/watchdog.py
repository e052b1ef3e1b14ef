"""Reports work that has stopped advancing, and where it stands."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
from ml_collections import ConfigDict

from ..core import heartbeat, threads
from . import processes


def watched(runtime: ConfigDict, doing: Callable[[], str]) -> AbstractContextManager[None]:
    """Reports once if no heartbeat comes for `watchdog_seconds`."""
    worker, began, reported = threading.current_thread(), time.monotonic(), None

    def look() -> None:
        nonlocal reported
        last = max(began, heartbeat.last())
        if last != reported and time.monotonic() - last > runtime.watchdog_seconds:
            reported = last
            reason = (
                f"{doing()} has made no progress for {runtime.watchdog_seconds:g} s "
                f"in process {jax.process_index()} (--runtime.watchdog_seconds)."
            )
            print(f"Watchdog: {reason}\n{_stacks(worker)}", file=sys.stderr, flush=True)
            if runtime.watchdog_exits:
                processes.leave(reason, 1)

    return threads.repeating(look, min(runtime.watchdog_seconds / 4, 10), "watchdog")


def _stacks(worker: threading.Thread) -> str:
    frames = sys._current_frames()
    return "".join(
        f"Thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if (thread is worker or thread.name.startswith(("feed", "checkpoint")))
        and thread.ident in frames
    )
