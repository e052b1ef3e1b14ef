"""Texts for `infer --method=embed`, packed into full rows."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from ml_collections import ConfigDict

from ...core.arithmetic import cdiv, round_up
from ...core.protocols import Batch, Dataset, Record
from ..io.columns import Columns
from ..io.fields import text_field
from ..io.sources import Source
from .dataset import TextDataset
from .group_dataset import GroupDataset
from .group_table import Entry
from .groups import RowFormat, as_inputs, framed
from .rows import pack_windows

_SHORTEST_ROW, _PACKED_TOGETHER = 256, 1024


class TextSettings(NamedTuple):
    """How a published encoder wants its texts."""

    longest: int | None = None
    lower_case: bool = False
    prompt: str = ""
    """Goes before each text."""


@dataclasses.dataclass(kw_only=True)
class Texts(GroupDataset):
    """Rows with a `text`, which is cut off at `seq_len`. They keep their other columns."""

    settings: TextSettings = TextSettings()  # noqa: RUF009

    @classmethod
    def like(cls, data: TextDataset, settings: TextSettings) -> Self:
        own = {name: getattr(data, name) for name in ("name", "batch_size", "source", "tokenizer")}
        return cls(
            **own, seq_len=settings.longest or data.seq_len, settings=settings, packing=False
        )

    def columns(self, source: Source) -> Columns:
        return source.columns_for([("text",)], ["id"], keep_others=True)

    def conversion_settings(self) -> object:
        return self.seq_len, self.settings

    def convert(self, row: Record) -> Entry:
        assert self.tokenizer
        if isinstance(row["text"], Iterator):  # A whole file, of which the start is enough.
            row = row | {"text": "".join(itertools.islice(row["text"], 1 + self.seq_len // 1024))}
        text = self.settings.prompt + text_field(row, "text")
        text = text.lower() if self.settings.lower_case else text
        ids, is_cut = framed(self.tokenizer, text, self.seq_len)
        notes = [f"are cut off at {self.seq_len:,} tokens"] * is_cut
        return Entry([as_inputs(ids or [0])], {"row": row}, notes)


@dataclasses.dataclass(kw_only=True)
class PackedTexts(Dataset):
    """`batch_size` counts rows. Texts are packed a stretch at a time, and come out in order."""

    texts: Texts

    def prepare(self, runtime: ConfigDict) -> str:
        content, sizes = self.texts.prepare(runtime), self.texts.sizes
        length = max(round_up(int(sizes.max()), 64), _SHORTEST_ROW)
        self._format = RowFormat(length=length, answers=1, examples=length // 8)
        self._room = np.maximum(sizes, 8)  # So that a row never has more texts than places.
        counts = (len(self._rows_of(n)) for n in range(cdiv(len(sizes), _PACKED_TOGETHER)))
        self._firsts = [0, *itertools.accumulate(counts)]
        return content

    def batches(self, start: int, rows: range) -> Iterator[Batch]:
        for batch in itertools.batched(self._rows(start), self.batch_size, strict=False):
            own = batch[rows.start : rows.stop]
            yield self._format.write([list(map(self.texts.group, numbers)) for numbers in own])

    def num_batches(self) -> int:
        return cdiv(self._firsts[-1], self.batch_size)

    def first_row_of(self, example: int) -> int:
        is_done = example == len(self._room)
        return self._firsts[-1 if is_done else example // _PACKED_TOGETHER]

    def records(self, first_example: int, rows: Iterator[Record]) -> Iterator[Record]:
        ready: dict[int, Record] = {}
        planned = zip(self._rows(self.first_row_of(first_example)), rows, strict=True)
        for number in range(first_example, len(self._room)):
            while number not in ready:
                numbers, outputs = next(planned)
                for slot, each in enumerate(numbers):
                    ready[each] = {name: x[slot] for name, x in outputs.items()}
            own = self.texts.record(number)
            yield {"id": own["id"]} | own["row"] | ready.pop(number)

    def _rows(self, start: int) -> Iterator[list[int]]:
        """The texts of each row from `start` on."""
        for stretch, (first, end) in enumerate(itertools.pairwise(self._firsts)):
            if end > start:
                yield from self._rows_of(stretch)[max(start - first, 0) :]

    def _rows_of(self, stretch: int) -> list[list[int]]:
        first = stretch * _PACKED_TOGETHER
        sizes = list(enumerate(self._room[first : first + _PACKED_TOGETHER].tolist(), first))
        return [[number for number, _ in row] for row in pack_windows(sizes, self._format.length)]


@dataclasses.dataclass(kw_only=True)
class EmbeddedText(TextDataset):
    """The text of a model that has a published way of embedding."""

    settings: TextSettings = TextSettings()  # noqa: RUF009

    def for_method(self, method: str) -> Dataset:
        if method != "embed":
            return super().for_method(method)
        texts = Texts.like(self, self.settings)
        return PackedTexts(name=self.name, batch_size=self.batch_size, texts=texts)
