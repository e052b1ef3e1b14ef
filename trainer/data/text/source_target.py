"""Rows for an encoder-decoder: `prompt` is the source, and `completion` the target."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ...core.arithmetic import round_up
from ...core.errors import UserError
from ...core.protocols import Batch, Dataset, Record
from ..io.columns import Columns
from ..io.fields import text_field
from ..io.sources import Source
from .examples import refuse_bad_answer
from .group_dataset import GroupDataset, by_example
from .group_table import Entry
from .groups import Group, RowFormat, Tokens, as_inputs, framed
from .predictions import Predictions


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoRowFormat(RowFormat):
    """Each row of targets has a row of sources, with the same examples in the same order."""

    source_length: int

    def pack(self, groups: Sequence[Group]) -> Batch:
        rows: list[list[Group]] = []
        rooms: list[np.ndarray] = []
        for group in sorted(groups, key=lambda g: -_needs(g)[0]) if self.examples > 1 else groups:
            needs = _needs(group)
            at = next((n for n, room in enumerate(rooms) if (room >= needs).all()), len(rows))
            if at == len(rows):
                rows.append([])
                rooms.append(np.array([self.source_length, self.length, self.examples]))
            rows[at].append(group)
            rooms[at] -= needs
        sides = (
            [[group._replace(sequences=[group.sequences[n]]) for group in row] for row in rows]
            for n in range(2)
        )
        sources = RowFormat(length=self.source_length, answers=1, examples=self.examples)
        found = sources.write(next(sides))
        both = {"source": found["inputs"], "source_segment_ids": found["segment_ids"]}
        return self.write(next(sides)) | both

    def zeros(self, rows: int) -> Batch:
        shape, names = (rows, self.source_length), ("source", "source_segment_ids")
        return super().zeros(rows) | {name: np.zeros(shape, np.int32) for name in names}


def _needs(group: Group) -> list[int]:
    return [*(len(each.ids) - 1 for each in group.sequences), 1]


@dataclasses.dataclass(kw_only=True)
class SourcesAndTargets(GroupDataset):
    """Each side is cut off at `seq_len`, and ends with EOS."""

    start_token: int = 0
    for_prediction: bool = False
    """Rows then keep their columns."""
    _ratio = 1.0  # Of the length of a row of targets to that of its sources.

    def columns(self, source: Source) -> Columns:
        """Naming `messages` turns on the other trainers' forms, such as Alpaca's."""
        shapes, optional = [("prompt", "completion")], ["id", "label", "messages"]
        return source.columns_for(shapes, optional, keep_others=self.for_prediction)

    def conversion_settings(self) -> object:
        return self.seq_len, self.start_token, self.for_prediction

    def convert(self, row: Record) -> Entry:
        assert self.tokenizer
        refuse_bad_answer(row)
        texts = text_field(row, "prompt"), text_field(row, "completion")
        (source, long_source), (target, long_target) = (
            framed(self.tokenizer, text, self.seq_len, ending)
            for text, ending in zip(texts, ((), self.tokenizer.eos_ids[:1]), strict=True)
        )
        if not (source and target):
            raise UserError("The prompt or the completion has no token.")
        cuts = {"prompt": long_source, "completion": long_target}
        notes = [f"have a {x} that is cut off by seq_len={self.seq_len}" for x in cuts if cuts[x]]
        ids = np.array([self.start_token, *target])
        sides = [as_inputs(source), Tokens(ids, np.arange(len(ids)) > 0)]
        return Entry(sides, {"row": row} if self.for_prediction else {}, notes)

    def row_format(self, length: int) -> RowFormat:
        plain = super().row_format(length)
        targets = round_up(math.ceil(length * self._ratio), 16)
        return TwoRowFormat(
            length=targets, source_length=length, answers=1, examples=plain.examples
        )

    def report(self, outputs: Iterable[Batch]) -> tuple[dict[str, float], Iterable[Record]]:
        found = {n: x for output in outputs for n, x in by_example(output).items()}
        loss, weight, exact = (
            np.array([x[name] for x in found.values()], np.float64)
            for name in ("loss", "weight", "exact_match")
        )
        perplexity = math.exp(min(np.average(loss, weights=weight), 700))
        metrics = {"perplexity": perplexity, "exact_match": float(exact.mean())}
        return metrics, (self.finish(number, found[number]) for number in sorted(found))

    def for_inference(self) -> Dataset:
        texts = dataclasses.replace(self, packing=False, for_prediction=True)
        return Predictions(
            name=self.name, batch_size=self.batch_size, texts=texts, describe=_trimmed
        )

    def _sizes(self) -> np.ndarray:
        """The length that a row of sources must have, for both sides to fit."""
        sources, targets = np.concatenate([t.lengths() for t in self.tables]).reshape(-1, 2).T
        self._ratio = float(np.clip(targets.mean() / sources.mean(), 1 / 4, 4))
        return np.maximum(sources, np.ceil(targets / self._ratio).astype(int))


def _trimmed(outputs: Record) -> Record:
    if "token_logprobs" not in outputs:
        return {}
    return {"token_logprobs": outputs["token_logprobs"][: outputs["num_tokens"]]}
