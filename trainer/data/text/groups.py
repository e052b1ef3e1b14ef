"""Packs groups, each a prompt with its answers, into rows in which the answers share the prompt.

Beside the decoder's own fields, a batch has:

- `examples`, [rows, examples]: each group's number in its dataset, counting from 1; 0 is none.
- `lengths`, [rows, examples, answers]: how many tokens of each answer are scored.
- `answer_ids`, [rows, time]: the place in `lengths`, flattened, that each token belongs to.
- `sharing`, if prompts are shared: the fields of `layers.sharing.Sharing`.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.arithmetic import cdiv, round_up
from ...core.protocols import Batch
from .rows import pack_windows
from .tokenizers import Tokenizer

_ROW_MULTIPLE = 64
_SHORTEST_FULL_ROW, _LONGEST_CHOSEN_ROW = 384, 1024
_EXAMPLES_TRIED = 2048


class Tokens(NamedTuple):
    """A prompt and one answer."""

    ids: np.ndarray
    scored: np.ndarray
    """Whether each id is predicted with a loss; never the first."""
    values: Mapping[str, Any] = {}
    """Further fields: a number for all scored tokens, or one for each."""


class Group(NamedTuple):
    """The sequences of one example."""

    number: int
    sequences: Sequence[Tokens]
    values: Mapping[str, Any] = {}
    """Further fields of the whole example."""


def framed(
    tokenizer: Tokenizer, text: str, most: int, ending: tuple[int, ...] = ()
) -> tuple[list[int], bool]:
    """At `most` so many ids, the tokenizer's special ones included, and whether it was cut off.
    `ending` serves where the tokenizer adds none."""
    text.encode()  # It refuses half of a surrogate pair.
    ids, ending = tokenizer.encode(text), tokenizer.suffix or ending
    ids, room = [*tokenizer.missing_prefix(ids), *ids], max(most - len(ending), 0)
    return [*ids[:room], *ending], len(ids) > room


def as_inputs(ids: Any) -> Tokens:
    """All are inputs, and the last has the one weight, by a target that means nothing."""
    return Tokens(np.append(ids, 0), np.arange(len(ids) + 1) == len(ids))


def shared_length(sequences: Sequence[Tokens]) -> int:
    """How many inputs they all start with, before any that predicts a scored token."""
    length = min(int(each.scored.argmax()) for each in sequences) - 1
    first = sequences[0].ids[:length]
    differs = np.any([each.ids[:length] != first for each in sequences], axis=0)
    return int(differs.argmax()) if differs.any() else length


def size_of(sequences: Sequence[Tokens], shares: bool) -> int:
    """The inputs that they take in one row."""
    saved = shared_length(sequences) * (len(sequences) - 1) if shares else 0
    return sum(len(each.ids) - 1 for each in sequences) - saved


def row_length(needed: int, least: int, longest: int) -> int:
    """For a batch whose largest group has `needed` inputs. Each length is compiled once, so there
    are few: the `least` that packs well, its doubles, and the `longest` that any group needs."""
    length = round_up(least, _ROW_MULTIPLE)
    most = max(length, round_up(longest, _ROW_MULTIPLE))
    while length < needed:
        length *= 2
    return min(length, most)


def best_row_length(sizes: np.ndarray, batch_size: int) -> int:
    """The `least` length that leaves random batches of such groups with the least padding. Short
    rows make slow products, so they are only for batches that fill no more."""
    shape = cdiv(_EXAMPLES_TRIED, max(batch_size, 16)), batch_size
    batches, longest = np.random.default_rng(0).choice(sizes, shape).tolist(), int(sizes.max())

    def cost(least: int) -> int:
        lengths = (row_length(max(batch), least, longest) for batch in batches)
        return sum(
            length * len(pack_windows(list(enumerate(batch)), length))
            for batch, length in zip(batches, lengths, strict=True)
        )

    shortest = round_up(min(_SHORTEST_FULL_ROW, int(sizes.mean() * batch_size) + 1), _ROW_MULTIPLE)
    return min(range(shortest, _LONGEST_CHOSEN_ROW + 1, _ROW_MULTIPLE), key=cost)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowFormat:
    """The shapes of a batch, and how groups may be placed in it."""

    length: int
    answers: int
    examples: int
    """The most in a row."""
    unfolding: float = 1.0
    """How many times longer a row may be with a prompt before each answer. 1 shares nothing."""
    splits: bool = False
    """Whether a group's answers may lie in different rows."""
    token_fields: Sequence[str] = ()
    example_fields: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """Zeros, of each field's shape and type."""

    @property
    def unfolded_length(self) -> int:
        return round_up(int(self.length * self.unfolding), _ROW_MULTIPLE)

    def pack(self, groups: Sequence[Group]) -> Batch:
        """Largest first, each into the first row with room. With one example to a row, in order."""
        rows: list[_Row] = []
        if self.examples > 1:
            groups = sorted(groups, key=lambda g: -size_of(g.sequences, self.unfolding > 1))
        for group in groups:
            shared = shared_length(group.sequences) if self.unfolding > 1 else 0
            left = list(group.sequences)
            for row in rows if self.examples > 1 else ():
                left = left and row.take(group, left, shared)
            while left:
                rows.append(_Row(self))
                left = rows[-1].take(group, left, shared)
                assert rows[-1].parts, "A group is longer than a row."
        return self._batch_of(rows)

    def write(self, rows: Sequence[Sequence[Group]]) -> Batch:
        """For groups that have been given their rows already, and that share no prompt."""
        filled = [_Row(self) for _ in rows]
        for row, groups in zip(filled, rows, strict=True):
            row.parts = [(group, list(group.sequences), 0) for group in groups]
        return self._batch_of(filled)

    def _batch_of(self, rows: Sequence[_Row]) -> Batch:
        batch = self.zeros(len(rows))
        for index, row in enumerate(rows):
            row.write(batch, index)
        return batch

    def zeros(self, rows: int) -> Batch:
        def zeros(dtype: Any, *shape: int) -> np.ndarray:
            return np.zeros((rows, *shape), dtype)

        whole = ("inputs", "targets", "segment_ids", "positions", "answer_ids")
        batch: Batch = {name: zeros(np.int32, self.length) for name in whole}
        batch |= {name: zeros(np.float32, self.length) for name in ("weights", *self.token_fields)}
        batch["examples"] = zeros(np.int32, self.examples)
        batch["lengths"] = zeros(np.float32, self.examples, self.answers)
        for name, zero in self.example_fields.items():
            batch[name] = zeros(zero.dtype, self.examples, *zero.shape)
        if self.unfolding > 1:
            # As one long segment, padding would cost more attention than all the sequences.
            own_segments = np.arange(self.unfolded_length, dtype=np.int32) + self.unfolded_length
            batch["sharing"] = {
                "sources": zeros(np.int32, self.unfolded_length),
                "segment_ids": zeros(np.int32, self.unfolded_length) + own_segments,
                "places": zeros(np.int32, self.length),
            }
        return batch


class _Row:
    def __init__(self, form: RowFormat) -> None:
        self._form, self._room, self._unfolded_room = form, form.length, form.unfolded_length
        self.parts: list[tuple[Group, list[Tokens], int]] = []

    def take(self, group: Group, sequences: list[Tokens], shared: int) -> list[Tokens]:
        """Returns those that it has no room for."""
        if len(self.parts) == self._form.examples:
            return sequences
        sizes = list(itertools.accumulate(len(each.ids) - 1 for each in sequences))
        count = sum(
            size - shared * n <= self._room and size <= self._unfolded_room
            for n, size in enumerate(sizes)
        )
        if not count or (count < len(sequences) and not self._form.splits):
            return sequences
        self._room -= sizes[count - 1] - shared * (count - 1)
        self._unfolded_room -= sizes[count - 1]
        self.parts.append((group, sequences[:count], shared))
        return sequences[count:]

    def write(self, batch: Batch, row: int) -> None:
        at = unfolded_at = segment = 0
        for slot, (group, sequences, shared) in enumerate(self.parts):
            batch["examples"][row, slot] = group.number + 1
            for name, value in group.values.items():
                batch[name][row, slot] = value
            prompt = np.arange(at, at + shared)
            for answer, (ids, scored, values) in enumerate(sequences):
                first, size, segment = shared if answer else 0, len(ids) - 1, segment + 1
                own = np.arange(at, at + size - first)
                fields = {
                    "inputs": ids[first:-1],
                    "targets": ids[first + 1 :],
                    "weights": scored[first + 1 :],
                    "positions": np.arange(first, size),
                    "segment_ids": segment,
                    "answer_ids": slot * self._form.answers + answer,
                }
                for name, value in fields.items():
                    batch[name][row, own] = value
                for name, value in values.items():
                    batch[name][row, own[scored[first + 1 :]]] = value
                batch["lengths"][row, slot, answer] = scored.sum()
                if sharing := batch.get("sharing"):
                    unfolded = np.arange(unfolded_at, unfolded_at + size)
                    sharing["sources"][row, unfolded] = np.concatenate([prompt[:first], own])
                    sharing["segment_ids"][row, unfolded] = segment
                    sharing["places"][row, own] = unfolded[first:]
                at, unfolded_at = at + len(own), unfolded_at + size
