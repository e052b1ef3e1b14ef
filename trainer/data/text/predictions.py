"""Texts for a classifier's `infer`: one to a row, in order."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ml_collections import ConfigDict

from ...core.arithmetic import round_up
from ...core.protocols import Batch, Dataset, Record
from .group_dataset import GroupDataset


@dataclasses.dataclass(kw_only=True)
class Predictions(Dataset):
    """Each record has its row's columns, and what `describe` makes of its `logits`."""

    texts: GroupDataset
    describe: Callable[[Any], Record]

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
            described = self.describe(outputs["logits"]) if "logits" in outputs else {}
            yield {"id": own["id"]} | own["row"] | outputs | described
