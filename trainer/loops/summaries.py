"""Metrics as `metrics.jsonl` and as TensorBoard events. Only the first process writes."""

import contextlib
import functools
import json
import sys
from collections.abc import Iterator
from typing import Any

from etils import epath

from ..backends import processes
from ..core import files
from ..core.contracts import Record

_METRICS = "metrics.jsonl"


class Summaries:
    def __init__(self, folder: epath.Path, first_step: int | None = None) -> None:
        """TensorBoard forgets what earlier writers said from `first_step` on."""
        self._folder, self._first_step = folder, first_step

    def append(self, row: Record) -> None:
        """For a step later than any so far."""
        if files.is_remote(self._folder):
            self.replace(row)
        elif processes.is_leader():
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / _METRICS).open("ab") as file:
                file.write(files.json_line(row))
            self._scalars(row)

    def replace(self, row: Record) -> None:
        """For any step: an earlier row of that step goes."""
        if processes.is_leader():
            others = [old for old in read_rows(self._folder) if old["step"] != row["step"]]
            _write_rows(self._folder, sorted([*others, row], key=lambda row: row["step"]))
            self._scalars(row)

    def text(self, tag: str, text: str, step: int) -> None:
        if processes.is_leader():
            self._events.text(tag, text, step)

    def image(self, tag: str, pixels: Any, step: int) -> None:
        if processes.is_leader():
            self._events.image(tag, pixels, step)

    def _scalars(self, row: Record) -> None:
        finite = {name: value for name, value in row.items() if abs(value) < 1e38}
        self._events.scalars(finite, finite.pop("step"))

    @functools.cached_property
    def _events(self) -> Any:
        with _hidden("torch"):  # tensorboardX would load it: a second, and 200 MB, for nothing.
            from .events import Events

        return Events(self._folder, self._first_step)


@contextlib.contextmanager
def _hidden(module: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    is_hidden = modules.setdefault(module, None) is None
    try:
        yield
    finally:
        if is_hidden:
            del modules[module]


def read_rows(folder: epath.Path) -> list[Record]:
    """A line that a crash cut short is left out."""
    path = folder / _METRICS
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith(b"}\n")]


def forget_after(summaries: epath.Path, step: int) -> None:
    """Drops the rows of steps that training is about to take again."""
    for path in summaries.glob(f"*/{_METRICS}"):
        _write_rows(path.parent, [row for row in read_rows(path.parent) if row["step"] <= step])


def _write_rows(folder: epath.Path, rows: list[Record]) -> None:
    with files.atomic_writer(folder / _METRICS) as file:
        file.writelines(map(files.json_line, rows))
