"""The prompts that a policy answers, and its answers as batches."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from ...core.errors import UserError
from ...core.protocols import Batch, Record
from ..io.columns import Columns
from ..io.sources import Source
from . import conversation
from .group_dataset import GroupDataset
from .group_table import Entry, Unusable
from .groups import Group, RowFormat, Tokens
from .prompts import SHAPES, is_chat, prompt_text, prompt_tokens, reference_of, without_its_answer

TOKEN_FIELDS = ("advantages", "loss_weights", "sampled_logprobs")
_MAX_UNFOLDING = 4
_LONG_ROW = 1024


@dataclasses.dataclass(kw_only=True)
class RolloutPrompts(GroupDataset):
    """`batch_size` counts prompts. Each keeps all its columns, for the rewards to read."""

    group_size: int
    max_new_tokens: int
    skips_truncated: bool = False
    """Whether answers that `max_new_tokens` cut off are left out of the loss."""
    needs_references: bool = False

    @property
    def most_rows(self) -> int:
        return self.batch_size * self.group_size

    @property
    def longest(self) -> int:
        return self._extent[1] + self.max_new_tokens

    def columns(self, source: Source) -> Columns:
        as_chat = bool(self.tokenizer and self.tokenizer.chat_template)
        optional = ["id", "reference", "completion", *conversation.FIELDS]
        return source.columns_for(SHAPES, optional, as_chat=as_chat, keep_others=True)

    def conversion_settings(self) -> object:
        return self.seq_len - self.max_new_tokens, self.needs_references

    def convert(self, row: Record) -> Entry:
        assert self.tokenizer
        row = without_its_answer(row)
        date = getattr(self.tokenizer, "date", None)
        ids = prompt_tokens(self.tokenizer, *prompt_text(self.tokenizer, row, date))
        if not ids:
            raise Unusable("have an empty prompt")
        if len(ids) + self.max_new_tokens > self.seq_len:
            raise Unusable("have a prompt that leaves no room for max_new_tokens in seq_len")
        unused = ("prompt",) if is_chat(row) else ("messages",)
        kept = {name: value for name, value in row.items() if name not in unused}
        kept |= {"reference": reference} if (reference := reference_of(row)) else {}
        if self.needs_references and not reference:
            raise Unusable("have no reference, which the default reward compares answers with")
        prompt = Tokens(np.array([*ids, 0]), np.arange(len(ids) + 1) == len(ids))
        return Entry([prompt], {"row": kept})

    def prepare(self, runtime: ConfigDict) -> str:
        if not self.max_new_tokens:
            raise UserError("max_new_tokens is 0, so there is no answer to reward.")
        if self.max_new_tokens >= self.seq_len:
            raise UserError(
                f"max_new_tokens ({self.max_new_tokens}) leaves a prompt no room in "
                f"seq_len={self.seq_len}."
            )
        return super().prepare(runtime)

    def answered(self, number: int, tokens: Sequence[int], **values: object) -> Tokens:
        """The prompt of that number with an answer. `values` are those of `TOKEN_FIELDS`."""
        prompt = self.group(number).sequences[0].ids[:-1]
        ids = np.concatenate([prompt, np.array(tokens, np.int32)])
        return Tokens(ids, np.arange(len(ids)) >= len(prompt), values)

    def pack_answers(self, groups: Sequence[Group], rows: range) -> Batch:
        """The share of the answers that falls to `rows`, of `most_rows`."""
        sizes = [len(each.ids) - 1 for group in groups for each in group.sequences]
        first, stop = (len(sizes) * row // self.most_rows for row in (rows.start, rows.stop))
        own, at = [], 0
        for group in groups:
            if part := group.sequences[max(first - at, 0) : max(stop - at, 0)]:
                own.append(group._replace(sequences=part))
            at += len(group.sequences)
        return self.row_format(self.row_length(max(sizes, default=1))).pack(own)

    def pack(self, numbers: np.ndarray, rows: range) -> Batch:
        """For checks that run no engine: each prompt's own ids stand in for its answers."""
        groups = []
        for number in numbers.tolist():
            ids = self.group(number).sequences[0].ids[:-1]
            answers = [
                self.answered(
                    number,
                    np.roll(ids, n)[: self.max_new_tokens].tolist(),
                    advantages=n % 2 - 0.5,
                    loss_weights=1,
                    sampled_logprobs=-5,
                )
                for n in range(self.group_size)
            ]
            groups.append(Group(number, answers))
        return self.pack_answers(groups, rows)

    def row_format(self, length: int) -> RowFormat:
        # Attention's cost follows the unfolded length, so size that for half-length answers.
        prompt = self._extent[0] if self._content else self.seq_len - self.max_new_tokens
        answer = self.max_new_tokens / 2
        count = min(self.group_size, max((length - prompt) / answer, 1))
        gain = count * (prompt + answer) / (prompt + count * answer)
        return RowFormat(
            length=length,
            answers=self.group_size,
            examples=self.batch_size if self.packing else 1,
            unfolding=min(gain, _MAX_UNFOLDING) if self.shares_prompts and gain > 1.1 else 1,
            splits=True,
            token_fields=TOKEN_FIELDS,
        )

    @functools.cached_property
    def _least_length(self) -> int:
        """Each row that a group reaches into repeats its prompt, so rows are long."""
        prompt = int(self._extent[0]) + 1
        whole = prompt + self.group_size * self.max_new_tokens
        return min(whole, max(_LONG_ROW, 2 * (prompt + self.max_new_tokens)))
