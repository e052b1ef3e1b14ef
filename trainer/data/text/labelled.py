"""Rows with a `text` and its `label`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.errors import UserError, unknown
from ...core.protocols import Dataset, Record
from ..io.columns import Columns
from ..io.fields import text_field
from ..io.sources import Source
from .group_dataset import GroupDataset
from .group_table import Entry, Unusable
from .groups import Group, RowFormat, framed
from .pairs import read_at_end
from .predictions import Predictions

MAX_LABELS = 10_000
_SHAPE = ("text", "label")


@dataclasses.dataclass(kw_only=True)
class LabelledTexts(GroupDataset):
    """A label is one of `labels` or, failing that, its number among them."""

    labels: Sequence[str]
    pad_id: int | None = None
    for_prediction: bool = False
    """Rows then need no label, and keep their columns."""

    def columns(self, source: Source) -> Columns:
        if self.for_prediction:
            return source.columns_for([("text",)], ["id", "label"], keep_others=True)
        return source.columns_for([_SHAPE], ["id"])

    def conversion_settings(self) -> object:
        return self.seq_len, self.pad_id, list(self.labels), self.for_prediction

    def convert(self, row: Record) -> Entry:
        assert self.tokenizer
        text = text_field(row, "text")
        ids, is_cut = framed(self.tokenizer, text, self.seq_len)
        if not (text.strip() or self.for_prediction):
            raise Unusable("have no text")
        record = {"row": row} if self.for_prediction else {"label": self._number_of(row)}
        notes = [f"are cut off by seq_len={self.seq_len}"] * is_cut
        return Entry([read_at_end(np.array(ids or [self.pad_id or 0]), self.pad_id)], record, notes)

    def row_format(self, length: int) -> RowFormat:
        fields = {"labels": np.zeros((), np.int32)}
        return dataclasses.replace(super().row_format(length), example_fields=fields)

    def group(self, number: int) -> Group:
        return (
            super().group(number)._replace(values={"labels": self.record(number).get("label", 0)})
        )

    def finish(self, number: int, outputs: Record) -> Record:
        record = super().finish(number, outputs) | {
            "label": self.labels[self.record(number)["label"]]
        }
        return record | (
            _prediction(self.labels, record.pop("logits")) if "logits" in record else {}
        )

    def for_inference(self) -> Dataset:
        return Predictions(
            name=self.name,
            batch_size=self.batch_size,
            texts=dataclasses.replace(self, packing=False, for_prediction=True),
            describe=lambda x: _prediction(self.labels, x["logits"]) if "logits" in x else {},
        )

    def _number_of(self, row: Record) -> int:
        name = label_of(row)
        if name in self._numbers:
            return self._numbers[name]
        are_names = not any(map(str.isdecimal, self.labels))
        if are_names and name.isdecimal() and int(name) < len(self.labels):
            return int(name)
        raise unknown("label", name[:80], self.labels, "--fdl.labels names those of a new head.")

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.labels)}


def _prediction(labels: Sequence[str], logits: Any) -> Record:
    logits = np.ravel(logits).astype(np.float64)
    probs = np.exp(logits - logits.max())
    return {"prediction": labels[logits.argmax()], "probability": float(1 / probs.sum())}


def label_of(row: Record) -> str:
    """The same name for 1, 1.0 and "1", and for true and "True", in any format."""
    value = row["label"]
    name = str(value) if isinstance(value, bool) else text_field(row, "label").strip()
    if not name:
        raise UserError("The label is empty.")
    whole, _, fraction = name.partition(".")
    if whole.removeprefix("-").isdecimal() and not fraction.strip("0"):
        return whole
    if whole.removeprefix("-").isdecimal() and fraction.isdecimal() and not isinstance(value, str):
        raise UserError(f"The label {name} is a fraction. A classifier takes classes, not scores.")
    return name.lower() if name.lower() in ("true", "false") else name


def labels_in(source: Source) -> list[str]:
    """Every label of the source, its held-out rows too, in order of number or name."""
    source, found = dataclasses.replace(source, eval_fraction=None), set()
    columns = source.columns_for([_SHAPE], ["id"])
    for where, row in (row for part in source.parts() for row in part.rows(columns)):
        try:
            found.add(label_of(row))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if len(found) > MAX_LABELS:
            raise UserError(f"{source.knob} has more than {MAX_LABELS:,} different labels.")
    are_numbers = all(name.removeprefix("-").isdecimal() for name in found)
    return sorted(found, key=int) if are_numbers else sorted(found)
