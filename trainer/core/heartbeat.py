"""The sign that this process's work still advances, which the watchdog looks for."""

import time

_last = 0.0


def beat() -> None:
    global _last
    _last = time.monotonic()


def last() -> float:
    return _last
