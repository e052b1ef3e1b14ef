"""Metrics as `metrics.jsonl` and as TensorBoard events. Only the first process writes."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from ..core import files, imports, locks
from ..core.protocols import Record
from ..distributed import processes
from .history import METRICS, read_rows


class Summaries:
    """Writes the metrics and texts of one summary folder."""

    def __init__(
        self, folder: epath.Path, trackers: Sequence[str], first_step: int | None = None
    ) -> None:
        """TensorBoard forgets what earlier writers said from `first_step` on."""
        self._folder, self._first_step = folder, first_step
        self._has_events = "tensorboard" in trackers and processes.is_leader()

    def append(self, row: Record) -> None:
        """For a step later than any so far."""
        if not processes.is_leader():
            return
        if files.is_remote(self._folder):
            _write_rows(self._folder, [*read_rows(self._folder), row])
        else:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / METRICS).open("ab") as file:
                file.write(files.json_line(row))
        self._scalars(row)

    def replace(self, row: Record) -> None:
        """For any step: an earlier row of that step goes."""
        if processes.is_leader():
            with _rewriting(self._folder) as rows:
                rows[:] = [*(old for old in rows if old["step"] != row["step"]), row]
            self._scalars(row)

    def remove(self, row: Record) -> None:
        with _rewriting(self._folder) as rows:
            rows[:] = [old for old in rows if old != row]

    def text(self, tag: str, text: str, step: int) -> None:
        if self._has_events:
            self._events.text(tag, text, step)

    def image(self, tag: str, pixels: Any, step: int) -> None:
        if self._has_events:
            self._events.image(tag, pixels, step)

    def _scalars(self, row: Record) -> None:
        finite = {name: value for name, value in row.items() if abs(value) < 1e38}
        if self._has_events:
            self._events.scalars(finite, finite.pop("step"))

    @functools.cached_property
    def _events(self) -> Any:
        # tensorboardX would load PyTorch and Google's client, each most of a second, for nothing.
        with imports.hidden("torch"), imports.without("google.cloud"):
            from .events import Events

        return Events(self._folder, self._first_step)


def forget_after(summaries: epath.Path, step: int) -> None:
    """Drops the rows of steps that training is about to take again."""
    for folder in files.matching(summaries, "*"):
        if (folder / METRICS).exists():
            with _rewriting(folder) as rows:
                rows[:] = [row for row in rows if row["step"] <= step]


@contextlib.contextmanager
def _rewriting(folder: epath.Path) -> Iterator[list[Record]]:
    """The rows, to change in place. Other processes may be adding those of other steps."""
    with locks.locked(folder / ".metrics.lock"):
        rows = read_rows(folder)
        yield rows
        _write_rows(folder, sorted(rows, key=lambda row: row["step"]))


def _write_rows(folder: epath.Path, rows: list[Record]) -> None:
    with files.atomic_writer(folder / METRICS) as file:
        file.writelines(map(files.json_line, rows))
