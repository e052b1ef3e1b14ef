"""Text as batches, for training and evaluation."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ...core import console, files
from ...core.arithmetic import cdiv
from ...core.errors import UserError
from ...core.protocols import Batch, Dataset, Record
from ..io.sources import Source
from ..order import RowOrder, changes_of_weights
from .corpus import Corpus, open_corpora
from .infer_dataset import TextExamples
from .rows import PackedRows, Rows, StreamRows
from .scoring import Scoreboard
from .tokenizers import Tokenizer


@dataclasses.dataclass(kw_only=True)
class TextDataset(Dataset):
    """Training shuffles and mixes rows without end; evaluation reads each once, in order.

    Row N of the sequence depends only on N and the seed, never on the number of processes.
    """

    source: Source
    tokenizer: Tokenizer | None
    vocab_size: int
    seq_len: int
    seed: int = 0
    packing: bool = True
    token_dtype: str = "uint16"
    mixture_schedule: Mapping[Any, Mapping[str, float]] = dataclasses.field(default_factory=dict)

    @property
    def purpose(self) -> str:
        return "train" if self.is_training else "eval"

    def check(self) -> None:
        self.source.parts()

    def for_inference(self) -> Dataset:
        # A subclass keeps its own fields and methods.
        examples: Any = object.__new__(type(type(self).__name__, (TextExamples, type(self)), {}))
        vars(examples).update(vars(self), packing=False)
        return examples

    def prepare(self, runtime: ConfigDict) -> str:
        changes = changes_of_weights(self.source.files, self.mixture_schedule, self.batch_size)
        self._tables: list[Rows] = []
        self._shares: list[tuple[range, float]] = []
        contents = []
        for source, weight in self.source.mixture():
            first = sum(table.count for table in self._tables)
            arguments = self.tokenizer, self.vocab_size, self.token_dtype, self.purpose
            corpora = open_corpora(source, *arguments, runtime)
            self._tables += map(self._cut, corpora)
            self._shares.append((range(first, sum(table.count for table in self._tables)), weight))
            contents.append(([corpus.content for corpus in corpora], weight))
        self._firsts = np.cumsum([0] + [table.count for table in self._tables])
        self._order = RowOrder(self, self._shares, self.seed, changes)
        self._length = max(
            table.facts["row_length"] if isinstance(table, PackedRows) else self.seq_len
            for table in self._tables
        )
        return files.digest(contents)

    def batches(self, start: int, rows: range) -> Iterator[Batch]:
        is_packed = self._needs_segments()
        for numbers, draws in self._order.batches(start, rows):
            batch = self._tables[0].read(numbers[:0], draws[:0], self._length)
            batch = {
                name: np.zeros((len(numbers), self._length), x.dtype) for name, x in batch.items()
            }
            for index, places, own in self._by_table(numbers):
                for name, part in (
                    self._tables[index].read(own, draws[places], self._length).items()
                ):
                    batch[name][places] = part
            if not is_packed:
                del batch["segment_ids"], batch["positions"]
            yield batch

    def blank_row(self) -> Batch:
        tokens = np.zeros((1, self.seq_len), np.int32)
        row = dict.fromkeys(("inputs", "targets", "segment_ids", "positions"), tokens)
        return row | {"weights": tokens.astype(np.float32)}

    def rows_per_epoch(self) -> int:
        return int(self._firsts[-1])

    def is_mixture(self) -> bool:
        return len(self._shares) > 1

    @property
    def corpora(self) -> list[Corpus]:
        return [table.corpus for table in self._tables]

    def num_batches(self) -> int | None:
        return None if self.is_training else cdiv(int(self._firsts[-1]), self.batch_size)

    def report(self, outputs: Iterable[Batch]) -> tuple[dict[str, float], Iterable[Record]]:
        board = Scoreboard(self.corpora)
        every_row = self._order.batches(0, range(self.batch_size))
        for output, (numbers, draws) in zip(outputs, every_row, strict=True):
            if not output.keys() >= {"losses", "correct"}:  # A model need not give these.
                return {}, ()
            for index, places, own in self._by_table(numbers):
                inputs, _ = self._tables[index].locate(own, draws[places], self._length)
                board.add(index, inputs, output["losses"][places], output["correct"][places])
        return board.metrics(), board.records()

    def _needs_segments(self) -> bool:
        """A row of a single document needs no mask beyond the causal one, which is faster."""
        return self.purpose == "infer" or any(
            len(t.corpus.examples) > 1 or not t.corpus.only_documents for t in self._tables
        )

    def _cut(self, corpus: Corpus) -> Rows:
        if self.is_training and self.packing and corpus.only_documents:
            return StreamRows(corpus, self.seq_len)
        table = PackedRows(corpus, self.seq_len, self.purpose, self.packing)
        too_long, dropped = table.facts["too_long"], table.facts["dropped"]
        if too_long or dropped:
            fate = f"{too_long:,} truncated, {dropped:,} dropped with no token left to learn from"
            message = (
                f"{self.source.knob}: {too_long + dropped:,} of {len(corpus.examples):,} examples "
                f"exceed seq_len={self.seq_len}: "
                f"{fate if self.is_training else 'scored in windows'}."
            )
            if not table.count:
                raise UserError(f"{message} Raise seq_len.")
            console.say(message)
        return table

    def _by_table(self, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        tables = np.searchsorted(self._firsts, numbers, side="right") - 1
        for index in set(tables.tolist()):
            places = np.flatnonzero(tables == index)
            yield index, places, numbers[places] - self._firsts[index]
