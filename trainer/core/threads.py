"""Work that goes on beside the main loop."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator


@contextlib.contextmanager
def repeating(work: Callable[[], None], seconds: float, name: str) -> Iterator[None]:
    """Calls `work` from a thread, at intervals, until the block ends."""
    done = threading.Event()

    def run() -> None:
        while not done.wait(seconds):
            work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()  # Were it to free arrays while Python exits, the process would abort.


def one_ahead[T](started: Iterable[T]) -> Iterator[T]:
    """Yields each item once the next has been drawn, so that the next is under way meanwhile."""
    return (item for item, _ in itertools.pairwise(itertools.chain(started, [None])))  # type: ignore[misc]
