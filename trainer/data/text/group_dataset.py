"""The base of datasets whose examples are groups: pairs, labelled texts, and prompts."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from ml_collections import ConfigDict

from ...config.runtime import cache_folder
from ...core import console, files
from ...core.arithmetic import cdiv
from ...core.errors import UserError
from ...core.protocols import Batch, Dataset, PackingDataset, Record
from ..io.cache import built_once
from ..io.columns import Columns
from ..io.sources import Source
from ..order import RowOrder, changes_of_weights
from .corpus import content_and_key
from .dataset import TextDataset
from .group_table import Entry, GroupTable
from .groups import Group, RowFormat, best_row_length, row_length
from .tokenizers import Tokenizer


@dataclasses.dataclass(kw_only=True)
class GroupDataset(PackingDataset):
    """`batch_size` counts examples. A step has the same ones however they are packed."""

    source: Source
    tokenizer: Tokenizer | None
    seq_len: int
    """The most inputs of one prompt and answer."""
    seed: int = 0
    packing: bool = True
    shares_prompts: bool = True
    mixture_schedule: Mapping[Any, Mapping[str, float]] = dataclasses.field(default_factory=dict)
    stores_reference: bool = False
    """Whether batches have `reference`, a number for each answer, from the array of that name."""

    answers: ClassVar[int] = 1
    _content = ""

    @abc.abstractmethod
    def columns(self, source: Source) -> Columns: ...

    @abc.abstractmethod
    def convert(self, row: Record) -> Entry: ...

    def conversion_settings(self) -> Any:
        """All that `convert` depends on, beside the tokenizer."""
        return self.seq_len

    def check(self) -> None:
        self.source.parts()

    def prepare(self, runtime: ConfigDict) -> str:
        if self._content:  # The stored reference would be lost.
            return self._content
        mixture = self.source.mixture()
        opened = [self._open(source, runtime) for source, _ in mixture]
        self.tables = [table for _, table in opened]
        self._firsts = np.cumsum([0, *map(len, self.tables)])
        spans = itertools.starmap(range, itertools.pairwise(self._firsts.tolist()))
        weights = [weight for _, weight in mixture]
        changes = changes_of_weights(self.source.files, self.mixture_schedule, self.batch_size)
        self._order = RowOrder(self, list(zip(spans, weights, strict=True)), self.seed, changes)
        self.sizes = self._sizes()
        self._extent = float(self.sizes.mean()), int(self.sizes.max())
        self.reference = np.full((len(self.sizes), self.answers), np.nan, np.float32)
        self._content = files.digest([content for content, _ in opened], weights)
        return self._content

    def numbers(self, start: int, stop: int | None = None) -> Iterator[np.ndarray]:
        """The examples of each batch, from place `start` in the sequence until `stop`."""
        batches = self._order.batches(start, range(self.batch_size))
        for first, (numbers, _) in zip(itertools.count(start, self.batch_size), batches):
            if stop is not None and first >= stop:
                return
            yield numbers if stop is None else numbers[: stop - first]

    def batches(self, start: int, rows: range, stop: int | None = None) -> Iterator[Batch]:
        return (self.pack(numbers, rows) for numbers in self.numbers(start, stop))

    def pack(self, numbers: np.ndarray, rows: range) -> Batch:
        """The part `rows` of a batch. All parts get rows of one length."""
        form = self.row_format(self.row_length(int(self.sizes[numbers].max())))
        return form.pack([self.group(n) for n in numbers[rows.start : rows.stop].tolist()])

    def row_format(self, length: int) -> RowFormat:
        reference = {"reference": np.zeros(self.answers, np.float32)}
        return RowFormat(
            length=length,
            answers=self.answers,
            examples=min(self.batch_size, length // 4) if self.packing else 1,
            unfolding=self.answers if self.shares_prompts else 1,
            example_fields=reference if self.stores_reference else {},
        )

    def blank_row(self) -> Batch:
        """The longest."""
        if not self._content:
            return self.row_format(row_length(1, self.answers * self.seq_len, 1)).zeros(1)
        return self.row_format(self.row_length(self.longest)).zeros(1)

    @property
    def longest(self) -> int:
        """The most inputs that have to lie in one row."""
        return self._extent[1]

    def row_length(self, needed: int) -> int:
        return row_length(needed, self._least_length, self.longest)

    @functools.cached_property
    def _least_length(self) -> int:
        return (
            best_row_length(self.sizes, self.batch_size)
            if self.packing
            else int(np.median(self.sizes))
        )

    def group(self, number: int) -> Group:
        table, index = self._locate(number)
        values = {"reference": self.reference[number]} if self.stores_reference else {}
        return Group(number, table.sequences(index), values)

    def record(self, number: int) -> Record:
        table, index = self._locate(number)
        return table.record(index)

    def for_inference(self) -> Dataset:
        """A language model's methods take plain text."""
        assert self.tokenizer
        own = {
            n: getattr(self, n) for n in ("name", "batch_size", "source", "tokenizer", "seq_len")
        }
        return TextDataset(**own, vocab_size=self.tokenizer.vocab_size).for_inference()

    def rows_per_epoch(self) -> int:
        return len(self.sizes)

    def is_mixture(self) -> bool:
        return len(self.tables) > 1

    def num_batches(self) -> int | None:
        return None if self.is_training else cdiv(len(self.sizes), self.batch_size)

    def report(self, outputs: Iterable[Batch]) -> tuple[dict[str, float], Iterable[Record]]:
        found = {number: x for output in outputs for number, x in by_example(output).items()}
        return {}, (self.finish(number, found[number]) for number in sorted(found))

    def finish(self, number: int, outputs: Record) -> Record:
        """An example's record."""
        return {"id": self.record(number)["id"]} | {n: x.tolist() for n, x in outputs.items()}

    def _sizes(self) -> np.ndarray:
        field = "shared_size" if self.shares_prompts else "size"
        return np.concatenate([table.entries[field] for table in self.tables])

    def _locate(self, number: int) -> tuple[GroupTable, int]:
        index = int(np.searchsorted(self._firsts, number, side="right")) - 1
        return self.tables[index], number - int(self._firsts[index])

    def _open(self, source: Source, runtime: ConfigDict) -> tuple[str, GroupTable]:
        parts, columns = source.parts(), self.columns(source)
        if self.tokenizer is None or any(part.holds_tokens for part in parts):
            raise UserError(f"{source.knob} must hold rows of text, and the model a tokenizer.")
        settings = type(self).__name__, self.conversion_settings(), [part.name for part in parts]
        content, key = content_and_key(source, parts, self.tokenizer, runtime, settings)
        rows = (row for part in parts for row in part.rows(columns))
        table = GroupTable(
            built_once(
                cache_folder(runtime, "tokens") / key,
                lambda draft: GroupTable.write(draft, source.knob, rows, self.convert),
            )
        )
        notes = table.report(source.knob)
        if not len(table):
            raise UserError(
                "\n".join([f"{source.knob}: {parts[0].name} has no usable row.", *notes])
            )
        for note in notes:
            console.say_once(note)
        return content, table


def by_example(outputs: Batch) -> dict[int, Record]:
    """Of a batch's outputs, those that have an entry for each of its `examples`."""
    examples = outputs["examples"]
    names: Sequence[str] = [
        name for name, x in outputs.items() if name != "examples" and x.shape[:2] == examples.shape
    ]
    return {
        int(examples[place]) - 1: {name: outputs[name][place] for name in names}
        for place in zip(*examples.nonzero(), strict=True)
    }
