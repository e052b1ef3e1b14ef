"""One holder at a time for a name in a local folder or a bucket."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterator

from etils import epath

from . import files, threads

BUCKET_HEARTBEAT_SECONDS = 10.0
_POLL_SECONDS = 0.05


class Taken(Exception):
    """A live process holds the lock."""


@contextlib.contextmanager
def locked(path: epath.Path, while_taken: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Waits for the lock. `while_taken` is called between tries, and may raise to give up."""
    attempt = _leased if files.is_remote(path) else _flocked
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(attempt(path))
                break
            except Taken:
                while_taken()
                time.sleep(_POLL_SECONDS)
        yield


@contextlib.contextmanager
def _flocked(path: epath.Path) -> Iterator[None]:
    """The system frees the lock of a process that dies."""
    import filelock

    lock = filelock.FileLock(path, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise Taken from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _leased(path: epath.Path) -> Iterator[None]:
    """A bucket has no locks, but it can write an object only if that is still as it was read.
    The holder keeps rewriting it, so one that stays the same has lost its holder."""
    import tensorstore

    store = tensorstore.KvStore.open(files.tensorstore_spec(path.parent)).result()
    seen = store.read(path.name).result()
    if seen.value:
        silent_for = max(0, time.time() - json.loads(seen.value)["time"])
        deadline = time.monotonic() + 3 * BUCKET_HEARTBEAT_SECONDS - silent_for
        while time.monotonic() < deadline and seen.value:
            time.sleep(1)
            before, seen = seen.value, store.read(path.name).result()
            if seen.value and seen.value != before:
                raise Taken
    generation = seen.stamp.generation

    def write() -> bool:
        nonlocal generation
        holder = json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()})
        written = store.write(path.name, holder, if_equal=generation).result().generation
        generation = written or generation
        return bool(written)

    def renew() -> None:
        with contextlib.suppress(ValueError):  # The bucket did not answer; the next beat may do.
            if not write():
                os.write(2, f"meshloop: another process has taken over {path}.\n".encode())
                os._exit(1)  # Anything that this process wrote from now on would be a second copy.

    if not write():
        raise Taken
    try:
        with threads.repeating(renew, BUCKET_HEARTBEAT_SECONDS, "lock"):
            yield
    finally:
        store.write(path.name, None, if_equal=generation).result()
