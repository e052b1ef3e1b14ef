"""What each shape of row means: the text to tokenize, and the part of it that has a loss."""

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...config import values
from ...core.errors import UserError
from ..io.columns import Columns
from ..io.fields import json_field, text_field
from ..io.sources import Source
from . import chat, conversation
from .chat_template import template_of
from .tokenizers import TextRange, Tokenizer

_SHAPES = (("prompt", "choices", "label"), ("prompt", "completion"), ("messages",), ("text",))


class Kind(enum.IntEnum):
    """The shape of row that an example came from."""

    DOCUMENT = 0
    COMPLETION = 1
    CHAT = 2
    WRONG_CHOICE = 3
    RIGHT_CHOICE = 4


class Example(NamedTuple):
    """A text, and the ranges of it that are scored."""

    kind: Kind
    text: Any
    """A string or, for a document, an iterator of its chunks."""
    scored: list[TextRange] | None = None
    """None is the whole text."""
    literal: Sequence[TextRange] = ()
    """Where a conversation spells a control token that stays text."""
    left_out: Iterable[str] = ()
    """What the chat template did not write."""


def example_columns(
    source: Source, tokenizer: Tokenizer | None, keep_others: bool = False
) -> Columns:
    as_chat = bool(tokenizer and tokenizer.chat_template)
    return source.columns_for(
        _SHAPES, ["id", *conversation.FIELDS], keep_others=keep_others, as_chat=as_chat
    )


def examples_of(row: dict[str, Any], tokenizer: Tokenizer, training: bool) -> list[Example]:
    """A row of choices gives an example for each; for training, only the right one."""
    if row.keys() >= set(_SHAPES[0]):
        prompt = text_field(row, "prompt")
        choices = values.check("choices", json_field(row, "choices"), list[str])
        read = values.parse if isinstance(row["label"], str) else values.check
        label = read("label", row["label"], values.Natural)
        if label >= len(choices) or not all(choices):
            raise UserError(f"label ({label}) must count from 0 into choices, none of them empty.")
        return [
            continuation(Kind.RIGHT_CHOICE if index == label else Kind.WRONG_CHOICE, prompt, choice)
            for index, choice in enumerate(choices)
            if index == label or not training
        ]
    refuse_bad_answer(row)
    if row.keys() >= set(_SHAPES[1]):
        return [
            continuation(Kind.COMPLETION, text_field(row, "prompt"), text_field(row, "completion"))
        ]
    if "messages" in row:
        turns = conversation.Conversation.of_row(row)
        return [Example(Kind.CHAT, *chat.render_with_answers(template_of(tokenizer), turns))]
    is_chunked = isinstance(row["text"], Iterator)
    return [Example(Kind.DOCUMENT, row["text"] if is_chunked else text_field(row, "text"))]


def refuse_bad_answer(row: dict[str, Any]) -> None:
    if "text" not in row and str(row.get("label")).strip().lower() == "false":
        raise UserError(
            "label is false, which marks a bad answer, and meshloop would score it as a good one. "
            "Remove such rows, or add --fdl.columns='{label: ignore}'."
        )


def all_text(sources: Iterable[Source]) -> Iterator[str]:
    """Every piece of text in the sources, for building a vocabulary."""
    for source in sources:
        columns = example_columns(source, None)
        for where, row in (row for part in source.parts() for row in part.rows(columns)):
            for field in [
                name for name in ("text", "prompt", "completion", "choices") if name in row
            ]:
                value = row[field]
                yield from map(str, value if isinstance(value, list | Iterator) else [value])
            try:
                turns = conversation.Conversation.of_row(row).messages if "messages" in row else []
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            yield from (f"{turn['role']}\n{turn['content']}" for turn in turns)


def continuation(kind: Kind, prompt: str, completion: str) -> Example:
    return Example(kind, prompt + completion, [(len(prompt), len(prompt) + len(completion))])
