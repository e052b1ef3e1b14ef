"""The inputs of decoding."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from ...core import files
from ...core.errors import UserError
from ...core.protocols import Record
from ..io.cache import content_digest
from ..io.columns import Row
from ..io.fields import text_field
from ..io.sources import Source
from . import answers, conversation
from .chat_template import template_of
from .tokenizers import TextRange, Tokenizer

SHAPES = (("prompt",), ("messages",))
_GAP = "\n\n"


def is_chat(row: Mapping[str, Any]) -> bool:
    """As in training, `messages` go before a `prompt` that has no `completion`."""
    has_messages = row.get("messages") not in (None, "") or "prompt" not in row
    return has_messages and not row.keys() >= {"prompt", "completion"}


def prompt_text(
    tokenizer: Tokenizer, row: Record, date: str | None
) -> tuple[str, list[TextRange] | None]:
    """What the model continues and, for a conversation, where that only spells control tokens."""
    if is_chat(row):
        return template_of(tokenizer).prompt(conversation.Conversation.of_row(row), date)
    return text_field(row, "prompt"), None


def prompt_tokens(tokenizer: Tokenizer, text: str, literal: list[TextRange] | None) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("The prompt is not valid Unicode.") from None
    if literal is not None:
        return tokenizer.encode_chat(text, literal)[0]
    ids = tokenizer.encode(text)
    return ids and [*tokenizer.missing_prefix(ids), *ids]


def identity_of(number: int, row: Mapping[str, Any]) -> dict[str, Any]:
    """The fields by which an output record names its input."""
    return {
        "id": row.get("id", number),
        "prompt": row.get("messages" if is_chat(row) else "prompt"),
    }


def reference_of(row: Mapping[str, Any]) -> str | None:
    """The text that the output should equal. An empty one is none."""
    texts = (text_field(row, name) for name in ("reference", "completion") if name in row)
    return next(filter(str.strip, texts), None)


@dataclasses.dataclass(kw_only=True)
class PromptSet:
    """The rows of `source` or, if that names no file, the literal `prompts`. Each comes after
    `num_fewshot` solved rows from `shots`."""

    name: str
    source: Source
    prompts: Sequence[str] = ()
    tokenizer: Tokenizer | None = None
    num_fewshot: int = 0
    shots: Source | None = None
    answer_pattern: str | None = None

    def prepare(self, runtime: ConfigDict, settings: Iterable[str]) -> str:
        """Reads every row once, so that a broken file is found before any work is done. Rows may
        set any of `settings`."""
        optional = ["id", "image", "reference", "completion", *conversation.FIELDS, *settings]
        as_chat = bool(self.tokenizer and self.tokenizer.chat_template)
        self._columns = self.source.columns_for(SHAPES, optional, as_chat=as_chat)
        self._parts = self.source.parts() if self.source.files or not self.prompts else []
        self._shots = self._read_shots()
        self.count, images, references = 0, "", 0
        for where, row in self.rows():
            self.count += 1
            try:
                references += bool(reference_of(row))
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            if isinstance(row.get("image"), str) and os.path.isfile(row["image"]):
                images = files.digest(images, content_digest(files.resolve(row["image"]), runtime))
        if not self.count:
            raise UserError(f"{self.source.knob}: {self._parts[0].name} has no prompts.")
        answers.check_pattern(self.answer_pattern, references)
        contents = [part.fingerprint(runtime) for part in self._parts]
        return files.digest(contents or self.prompts, self.source.columns, images, self._shots)

    def rows(self) -> Iterator[Row]:
        own: Iterable[Row] = ((f"prompts[{n}]", {"prompt": x}) for n, x in enumerate(self.prompts))
        if self._parts:
            own = (row for part in self._parts for row in part.rows(self._columns))
        for where, row in own:
            try:
                row = without_its_answer(row)
                yield where, self._after_the_shots(row) if self._shots else row
            except UserError as error:
                raise UserError(f"{where}: {error}") from None

    def _read_shots(self) -> list[Record]:
        """One more than is needed, so that no row has to follow itself."""
        if not self.num_fewshot:
            return []
        if not (self.shots and self.shots.files):
            raise UserError("num_fewshot takes its solved rows from train_files, which is not set.")
        rows = (row for part in self.shots.parts() for row in part.rows(self._columns))
        shots = []
        for where, row in itertools.islice(rows, self.num_fewshot + 1):
            shots.append(without_its_answer(row))
            if not reference_of(shots[-1]):
                raise UserError(f"{where}: num_fewshot needs rows with a completion or an answer.")
        if len(shots) < self.num_fewshot:
            raise UserError(
                f"num_fewshot is {self.num_fewshot}, but train_files has {len(shots)} rows."
            )
        return shots

    def _after_the_shots(self, row: Record) -> Record:
        field = "messages" if is_chat(row) else "prompt"
        if any(is_chat(shot) != is_chat(row) for shot in self._shots):
            raise UserError("num_fewshot needs rows of one form, as text or as conversations.")
        shots = [shot for shot in self._shots if shot[field] != row[field]][: self.num_fewshot]
        solved = [text_field(x, "completion" if "completion" in x else "reference") for x in shots]
        if field == "prompt":
            before = "".join(
                text_field(x, field) + y + _GAP for x, y in zip(shots, solved, strict=True)
            )
            # A base model would go on to make up the next question.
            stop = {} if any(_GAP in text for text in solved) else {"default_stop": _GAP}
            return stop | row | {field: before + text_field(row, field)}
        turns = conversation.Conversation.of_row(row).messages
        lead = [turn for turn in turns[:1] if turn["role"] == "system"]
        earlier = [
            turn
            for shot, text in zip(shots, solved, strict=True)
            for turn in (
                *conversation.Conversation.of_row(shot).messages,
                {"role": "assistant", "content": text},
            )
            if turn["role"] != "system"
        ]
        return row | {field: lead + earlier + turns[len(lead) :]}


def without_its_answer(row: Record) -> Record:
    """A conversation that ends with the assistant's turn has that as its reference."""
    try:
        turns = conversation.Conversation.of_row(row).messages if is_chat(row) else []
    except UserError:  # The generator refuses this row alone.
        return row
    if len(turns) < 2 or turns[-1]["role"] != "assistant":
        return row
    return {"reference": turns[-1]["content"]} | row | {"messages": turns[:-1]}
