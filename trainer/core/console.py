"""What the user sees: short lines, and a progress bar when stderr is a terminal."""

import contextlib
import functools
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

from tqdm import tqdm

from . import heartbeat

_PLAIN_LINE_SECONDS = 10.0
_muted = False
# tqdm's default lock starts a helper process, which warns of a leaked semaphore after a signal.
tqdm.set_lock(threading.RLock())


def mute() -> None:
    """Silences this process. In a cluster, only the first one prints."""
    global _muted
    _muted = True


@contextlib.contextmanager
def muted() -> Iterator[None]:
    global _muted
    before, _muted = _muted, True
    try:
        yield
    finally:
        _muted = before


def say(text: str) -> None:
    if not _muted:
        tqdm.write(text, file=sys.stderr)


@functools.cache
def say_once(text: str) -> None:
    say(text)


def result(text: str) -> None:
    """Prints to stdout. Control codes are dropped, since generated text may hold any."""
    if not _muted:
        plain = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(plain.encode(encoding, "replace").decode(encoding), file=sys.stdout)


def format_metrics(metrics: dict[str, Any]) -> str:
    shown = {k: f"{v:,}" if isinstance(v, int) else f"{v:.5g}" for k, v in metrics.items()}
    return "  ".join(f"{name} {value}" for name, value in shown.items())


def format_bytes(count: float) -> str:
    unit, factor = next(
        pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if max(count, 1e3) >= pair[1]
    )
    return f"{count / factor:,.1f} {unit}"


def table(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[f"{x:.5g}" if isinstance(x, float) else str(x) for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


class Progress:
    """A bar on a terminal; elsewhere a plain line every few seconds. Quick work shows nothing."""

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._first = self._done = done
        self._detail = ""
        self._started: float | None = None
        self._spoke = time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and not _muted:
            self._bar = tqdm(
                desc=label,
                total=total,
                initial=done,
                unit=unit,
                unit_scale=unit == "byte",
                delay=0.5,
                leave=False,
                dynamic_ncols=True,
            )

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        heartbeat.beat()
        if self._started is None:  # The first part includes compiling, which says nothing of pace.
            self._first, self._started = self._done, time.monotonic()
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() - self._spoke >= _PLAIN_LINE_SECONDS:
            self._speak()

    def show(self, detail: str) -> None:
        self._detail = detail
        if self._bar is not None:
            self._bar.set_postfix_str(detail, refresh=False)

    def _speak(self) -> None:
        self._spoke = time.monotonic()
        count, left = f"{self._done:,}" + (f"/{self._total:,}" if self._total else ""), ""
        if self._total and self._started and self._done > self._first:
            pace = (self._spoke - self._started) / (self._done - self._first)
            left = f"{tqdm.format_interval(pace * (self._total - self._done))} left"
        say("  ".join(filter(None, [f"{self._label} {self._unit} {count}", self._detail, left])))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
