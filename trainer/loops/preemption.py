"""Turns SIGTERM and Ctrl-C into a request to stop, which all processes see at the same step."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ..core import console


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], bool]]:
    """Yields a function to call with the number of every step. A second Ctrl-C stops at once."""
    in_cluster, requested = jax.process_count() > 1, threading.Event()

    def handle(number: int, frame: Any) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()
        if in_cluster:  # JAX's own SIGTERM handler tells the other processes.
            os.kill(os.getpid(), signal.SIGTERM)

    def should_stop(step: int) -> bool:
        stops = requested.is_set()
        if in_cluster:
            from jax.experimental import multihost_utils

            stops = multihost_utils.reached_preemption_sync_point(step)
        if stops:
            console.say(f"Asked to stop: saving step {step}.")
        return stops

    numbers = [signal.SIGINT] if in_cluster else [signal.SIGINT, signal.SIGTERM]
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if on_main_thread}
    try:
        yield should_stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
