"""Reads the results of training steps without holding up the devices."""

import collections
import time
from typing import Any

import jax

from ..core import hardware
from ..core.contracts import Record, means

_STEPS_AHEAD = 2


class Meter:
    """Only ever waits for a step that has later ones queued behind it, until `drain` is called.

    That also bounds how far the host runs ahead, so a signal is answered within a few steps.
    """

    def __init__(self, started_at: float, flops_per_step: float | None) -> None:
        self._started_at = started_at
        peak = hardware.peak_flops(jax.local_devices()[0].device_kind)
        self._peak_seconds = (
            flops_per_step / (peak * jax.device_count()) if flops_per_step and peak else None
        )
        self._queued: collections.deque[tuple[int, Any]] = collections.deque()
        self._compiling = True
        self.latest: Record = {}
        self.restart()

    def add(self, step: int, results: Any) -> None:
        self._queued.append((step, results))
        while len(self._queued) > (0 if self._compiling else _STEPS_AHEAD):
            self._read()

    def drain(self) -> Record:
        """The row of the last step added."""
        while self._queued:
            self._read()
        return self.latest

    def restart(self) -> None:
        """Throughput is measured from here."""
        self._since, self._tokens, self._steps = time.monotonic(), 0.0, 0

    def _read(self) -> None:
        step, results = self._queued.popleft()
        metrics, gauges = jax.tree.map(lambda array: array.item(), results)
        now = time.monotonic()
        self._tokens += metrics["tokens"][0] if "tokens" in metrics else metrics["loss"][1]
        self._steps += 1
        self.latest = {"step": step, "loss": float("nan"), **means(metrics), **gauges}
        self.latest["tokens_per_second"] = self._tokens / (now - self._since)
        self.latest["elapsed_seconds"] = time.time() - self._started_at
        if self._peak_seconds:
            self.latest["mfu"] = self._peak_seconds * self._steps / (now - self._since)
        if self._compiling:
            self._compiling = False
            self.restart()
