"""Reads the results of training steps without holding up the devices."""

import collections
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from ..core import hardware
from ..core.errors import RunError
from ..core.protocols import Record, means

_STEPS_AHEAD = 2
_SLOW_SECONDS = 2.0


class StepMetrics(Mapping[str, Any]):
    """A step's metrics, which are fetched from the devices only if someone reads them."""

    def __init__(self, fetch: Callable[[], Record]) -> None:
        self._read, self._row = fetch, Record()

    def _fetch(self) -> Record:
        self._row = self._row or self._read()
        return self._row

    def __getitem__(self, name: str) -> Any:
        return self._fetch()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fetch())

    def __len__(self) -> int:
        return len(self._fetch())


class Meter:
    """Reads each step's metrics a few steps late, so that the devices stay busy, and measures
    throughput. `drain` waits for all steps.

    The host runs only those few steps ahead, so a signal is answered soon. Slow steps
    are not queued at all: after a signal, only the one under way is finished before saving.
    """

    def __init__(
        self,
        started_at: float,
        flops_per_step: float | None,
        max_skipped: int,
        tokens_seen: int | None = 0,
    ) -> None:
        """Raises once `max_skipped` steps in a row were not finite."""
        self._started_at, self._max_skipped = started_at, max_skipped
        self._skipped_in_a_row, self._is_paused, self.tokens_seen = 0, False, tokens_seen
        self.seconds_per_step: float | None = None
        peak = hardware.peak_flops(jax.local_devices()[0].device_kind)
        self._peak_seconds = (
            flops_per_step / (peak * jax.device_count()) if flops_per_step and peak else None
        )
        self._queued: collections.deque[tuple[Record, Any]] = collections.deque()
        self._compiling = self._is_slow = True
        self.latest: Record = {}
        self.restart()

    def add(self, host_metrics: Record, results: Any) -> StepMetrics:
        """`host_metrics` has the `step`, and any other metrics that need no device."""
        self._queued.append((host_metrics, results))
        self._read_until(0 if self._is_slow else _STEPS_AHEAD)
        return StepMetrics(self.drain)

    def drain(self) -> Record:
        """The row of the last step added. Time from here to `resume` does not count."""
        self._read_until(0)
        self._is_paused = True
        return self.latest

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self.restart()

    def _read_until(self, left: int) -> None:
        while len(self._queued) > left and self._skipped_in_a_row < self._max_skipped:
            self._read()
        if self._skipped_in_a_row >= self._max_skipped:
            raise RunError(
                f"The loss or its gradient was not finite in {self._skipped_in_a_row} steps in a "
                f"row, up to step {self.latest['step']}. Those updates were skipped. "
                "Try a lower learning_rate, or dtype=float32."
            )

    def restart(self) -> None:
        """Throughput is measured from here."""
        self._since, self._tokens, self._steps = time.monotonic(), 0.0, 0

    def _read(self) -> None:
        host_metrics, results = self._queued.popleft()
        # Python handles no signal while it waits inside JAX.
        while self._is_slow and not jax.tree.leaves(results)[0].is_ready():
            time.sleep(0.002)
        metrics, gauges = jax.tree.map(lambda array: array.item(), results)
        now, self._skipped_in_a_row = time.monotonic(), gauges.pop("skipped_in_a_row")
        tokens = metrics["tokens"][0] if "tokens" in metrics else metrics["loss"][1]
        self._tokens += tokens
        self._steps += 1
        self._is_slow = self._compiling or now - self._since > _SLOW_SECONDS * self._steps
        self.latest = {**host_metrics, "loss": float("nan"), **means(metrics), **gauges}
        if self.tokens_seen is not None and math.isfinite(tokens):
            self.latest["tokens_seen"] = self.tokens_seen = self.tokens_seen + round(tokens)
        self.seconds_per_step = None if self._compiling else (now - self._since) / self._steps
        self.latest["tokens_per_second"] = self._tokens / (now - self._since)
        self.latest["elapsed_seconds"] = time.time() - self._started_at
        if self._peak_seconds:
            self.latest["mfu"] = self._peak_seconds * self._steps / (now - self._since)
        if self._compiling:
            self._compiling = False
            self.restart()
