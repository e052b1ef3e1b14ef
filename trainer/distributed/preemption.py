"""Turns SIGTERM and Ctrl-C into a request to stop, which all processes see at the same point."""

import signal
import threading
from typing import Any, Self

from . import processes


class Stopped(BaseException):
    """Breaks off an evaluation or a decode, so that the trainer can save."""


class StopRequests:
    """All processes call `is_due` equally often, at the same points. A second Ctrl-C raises."""

    def __init__(self) -> None:
        self._calls, self._interrupted = 0, False
        self._last_call: int | None = None
        self._asked, self._counting = threading.Event(), threading.Lock()

    def is_due(self) -> bool:
        with self._counting:
            self._calls += 1
            return self._last_call is not None and self._calls >= self._last_call

    def check(self) -> None:
        if self.is_due():
            raise Stopped

    def __enter__(self) -> Self:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        self._is_open = True
        processes.stop_listeners.append(self._asked.set)
        processes.exchange("main")  # No request may come before all can hear it.
        self._thread = threading.Thread(target=self._agree, name="preemption", daemon=True)
        self._thread.start()
        self._handlers = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, failure: type | None, *details: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        processes.stop_listeners.remove(self._asked.set)
        self._is_open = False
        self._asked.set()
        if failure is None:
            self._thread.join()

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        if not self._asked.is_set():
            self._asked.set()
            processes.ask_all_to_stop()

    def _agree(self) -> None:
        """Each process holds still while they find the first point that none has passed. One that
        has finished says None, and then the others are about to finish too."""
        self._asked.wait()
        with self._counting:
            calls = processes.exchange("stop", self._calls if self._is_open else None)
            if None not in calls:
                self._last_call = max(calls) + 1
