"""A group dataset's examples for `infer`: one to a row, in order."""

import dataclasses
from collections.abc import Callable, Iterator

from ml_collections import ConfigDict

from ...core.arithmetic import round_up
from ...core.protocols import Batch, Dataset, Record
from .group_dataset import GroupDataset


@dataclasses.dataclass(kw_only=True)
class Predictions(Dataset):
    """Each record has its row's columns, and what `describe` makes of its outputs."""

    texts: GroupDataset
    describe: Callable[[Record], Record] = lambda outputs: {}

    def prepare(self, runtime: ConfigDict) -> str:
        return self.texts.prepare(runtime)

    def batches(self, start: int, rows: range) -> Iterator[Batch]:
        form = self.texts.row_format(round_up(int(self.texts.sizes.max()), 64))
        for numbers in self.texts.numbers(start):
            yield form.pack(list(map(self.texts.group, numbers[rows.start : rows.stop].tolist())))

    def num_batches(self) -> int | None:
        return self.texts.num_batches()

    def records(self, first_example: int, rows: Iterator[Record]) -> Iterator[Record]:
        for number, outputs in enumerate(rows, first_example):
            own = self.texts.record(number)
            yield {"id": own["id"]} | own["row"] | outputs | self.describe(outputs)
