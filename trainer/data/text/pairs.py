"""Rows with a `prompt`, a `chosen` answer and a `rejected` one, as text or as messages."""

import dataclasses
import os
from typing import ClassVar

import numpy as np

from ...core.errors import UserError
from ...core.protocols import Dataset, Record
from ..io.columns import Columns
from ..io.fields import number_field, text_field
from ..io.formats import messages_in
from ..io.sources import Source
from . import chat, conversation
from .chat_template import template_of
from .conversation import Conversation, Message
from .examples import Example, Kind, continuation
from .group_dataset import GroupDataset
from .group_table import Entry, Unusable
from .groups import Group, RowFormat, Tokens, as_inputs
from .predictions import Predictions
from .tokenize import encode_examples
from .tokenizers import Tokenizer

SIDES = ("chosen", "rejected")
_ANSWERED = (("prompt", "completion"), ("messages",), ("text",))


@dataclasses.dataclass(kw_only=True)
class Pairs(GroupDataset):
    """Each side is scored on its answer, through the token that ends it."""

    answers = 2
    optional_fields: ClassVar[tuple[str, ...]] = ("prompt", "id", *conversation.FIELDS)

    def columns(self, source: Source) -> Columns:
        return source.columns_for([SIDES], self.optional_fields, takes_incomplete_rows=True)

    def convert(self, row: Record) -> Entry:
        assert self.tokenizer
        examples = _examples(row, self.tokenizer)
        whole = [Tokens(*each) for each in encode_examples(self.tokenizer, examples, self._ending)]
        if not all(each.scored.any() for each in whole):
            raise Unusable("have a side with no token to score")
        if _are_alike(whole):
            raise Unusable("have two identical sides")
        # Each side is cut by itself, so a short one stays whole.
        cut = [self.fitted(each) for each in whole]
        if _are_alike(cut) or not all(each.scored[: self.seq_len + 1].any() for each in whole):
            raise Unusable(f"lose an answer, or all difference, to seq_len={self.seq_len}")
        notes = [
            f"have {what} left out by the chat template" for x in examples for what in x.left_out
        ]
        if any(len(self.fitted(x, cuts=False).ids) > self.seq_len + 1 for x in whole):
            notes.append(f"have an answer cut off by seq_len={self.seq_len}")
        return Entry(cut, notes=dict.fromkeys(notes))

    def fitted(self, sequence: Tokens, cuts: bool = True) -> Tokens:
        """The sequence as the model gets it: within `seq_len`, and ending on a scored token."""
        scored = np.flatnonzero(sequence.scored[: self.seq_len + 1 if cuts else None])
        end = scored[-1] + 1 if len(scored) else 0
        return Tokens(sequence.ids[:end], sequence.scored[:end])

    @property
    def _ending(self) -> tuple[int, ...]:
        return self.tokenizer.eos_ids[:1] if self.tokenizer else ()


@dataclasses.dataclass(kw_only=True)
class RewardPairs(Pairs):
    """Each side is scored as a whole, at its last token. Batches have each pair's `margins`."""

    pad_id: int | None = None

    optional_fields = (*Pairs.optional_fields, "margin")

    def convert(self, row: Record) -> Entry:
        record = {"margin": number_field(row, "margin")}
        return dataclasses.replace(super().convert(row), record=record)

    def row_format(self, length: int) -> RowFormat:
        form = super().row_format(length)
        fields = {**form.example_fields, "margins": np.zeros((), np.float32)}
        return dataclasses.replace(form, example_fields=fields)

    def group(self, number: int) -> Group:
        group, margin = super().group(number), self.record(number).get("margin", 0)
        return group._replace(values={**group.values, "margins": margin})

    def conversion_settings(self) -> object:
        return self.seq_len, self.pad_id

    def fitted(self, sequence: Tokens, cuts: bool = True) -> Tokens:
        return read_at_end(sequence.ids[: self.seq_len if cuts else None], self.pad_id)

    def for_inference(self) -> Dataset:
        own = {name: getattr(self, name) for name in ("name", "batch_size")}
        texts = RewardedTexts(
            **own,
            source=self.source,
            tokenizer=self.tokenizer,
            seq_len=self.seq_len,
            packing=False,
            shares_prompts=False,
            pad_id=self.pad_id,
        )
        return Predictions(
            **own,
            texts=texts,
            describe=lambda x: {"reward": x["logits"][0]} if "logits" in x else {},
        )

    def answered(self, row: Record, text: str) -> Tokens:
        """A row of prompts with a generated answer, in the same form and uncut."""
        if "messages" not in row:
            return self.read({"prompt": row["prompt"], "completion": text})
        turns = [*Conversation.of_row(row).messages, {"role": "assistant", "content": text}]
        return self.read({"messages": turns} | {n: row.get(n) for n in conversation.FIELDS})

    def read(self, row: Record) -> Tokens:
        """A `prompt` with its `completion`, or `messages`, or a `text`."""
        assert self.tokenizer
        if row.keys() >= {"prompt", "completion"}:
            example = continuation(Kind.COMPLETION, *(text_field(row, n) for n in _ANSWERED[0]))
        elif "messages" in row:
            template = template_of(self.tokenizer)
            turns = template.escape(Conversation.of_row(row))
            text, literal = template.unescape(template.render(turns, template.tokenizer.date))
            example = Example(Kind.CHAT, text, [], literal)
        else:
            example = continuation(Kind.COMPLETION, "", text_field(row, "text"))
        [(ids, _)] = encode_examples(self.tokenizer, [example], self._ending)
        return read_at_end(ids, self.pad_id)


@dataclasses.dataclass(kw_only=True)
class RewardedTexts(RewardPairs):
    """Single texts, for a reward model's `infer`."""

    answers = 1

    def columns(self, source: Source) -> Columns:
        return source.columns_for(_ANSWERED, ["id", *conversation.FIELDS], keep_others=True)

    def convert(self, row: Record) -> Entry:
        ids = self.read(row).ids[:-1]
        notes = [f"are cut off by seq_len={self.seq_len}"] * (len(ids) > self.seq_len)
        return Entry([read_at_end(ids[: self.seq_len], self.pad_id)], {"row": row}, notes)


def read_at_end(ids: np.ndarray, pad_id: int | None) -> Tokens:
    """As Transformers reads a sequence: at its last token that is not padding."""
    return as_inputs(ids[: np.flatnonzero(ids != pad_id).max(initial=0) + 1])


def _are_alike(sides: list[Tokens]) -> bool:
    return np.array_equal(sides[0].ids, sides[1].ids)


def _examples(row: Record, tokenizer: Tokenizer) -> list[Example]:
    if not all(side in row and row[side] != [] and str(row[side]).strip() for side in SIDES):
        raise Unusable("lack a chosen or a rejected side")
    turns = {name: messages_in(row, name) for name in ("prompt", *SIDES)}
    if any(turns.values()):
        template = template_of(tokenizer)
        return [
            Example(
                Kind.CHAT,
                *chat.render_with_answers(template, Conversation.of_row(row | {"messages": x})),
            )
            for x in _conversations(row, turns)
        ]
    sides = [text_field(row, side) for side in SIDES]
    prompt = text_field(row, "prompt") if "prompt" in row else ""
    if not prompt:  # It is the sides' common start, up to the word in which they differ.
        common = os.path.commonprefix(sides)  # noqa: RUF071
        prompt = common[: max(common.rfind(" "), common.rfind("\n"), 0)]
        sides = [side[len(prompt) :] for side in sides]
    return [continuation(Kind.COMPLETION, prompt, side) for side in sides]


def _conversations(row: Record, turns: dict[str, list[Message] | None]) -> list[list[Message]]:
    """Turns that both sides have are the prompt, and are not scored."""
    sides = [turns[s] or [{"role": "assistant", "content": text_field(row, s)}] for s in SIDES]
    if sides[0] == sides[1]:
        raise Unusable("have two identical sides")
    prompt = turns["prompt"] or []
    if all(side[0]["role"] == "assistant" for side in sides):
        if not prompt and "prompt" not in row:
            raise UserError("The sides are answers alone, so the row needs a prompt.")
        prompt = prompt or [{"role": "user", "content": text_field(row, "prompt")}]
    sides = [side if side[: len(prompt)] == prompt else prompt + side for side in sides]
    common = max(len(os.path.commonprefix([list(map(repr, x)) for x in sides])), len(prompt))  # noqa: RUF071
    return [
        [
            turn | {"weight": 0} if index < common and turn["role"] == "assistant" else turn
            for index, turn in enumerate(side)
        ]
        for side in sides
    ]
