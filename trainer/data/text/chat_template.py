"""A tokenizer's chat template, which Transformers runs in Jinja's sandbox."""

import collections
import contextlib
import datetime
import functools
import inspect
import json
import re
import secrets
import string
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...core import imports
from ...core.errors import UserError
from .conversation import Conversation, Message
from .tokenizers import HubTokenizer, TextRange, Tokenizer

# Marks are digits, which pass through every filter of a template. No input can guess them.
_SECRET = str(10**19 + secrets.randbelow(9 * 10**19))
PROBE = f"{_SECRET}0"
"""Text that stands in for a message's content, to show where the template puts it."""
_ESCAPED = re.compile(rf"{_SECRET}1(\d{{7}})")
_MARKER = r"<[^<>\n]*>|\[[^\[\]\n]*\]"
_CALL = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
_FIXED_DATE = (
    "{% macro strftime_now(form) %}{% set text = namespace(value=form) %}"
    "{% for code, part in date_parts.items() %}"
    "{% set text.value = text.value.replace(code, part) %}"
    "{% endfor %}{{ text.value }}{% endmacro %}{{ '' }}"
)


class Endings(NamedTuple):
    """The markers with which a template ends an assistant's turn. Any may be empty."""

    last: str
    """At the end of the conversation. Decoding stops here."""
    earlier: str
    after_call: str
    """Of a turn that calls a tool."""


class Prompt(NamedTuple):
    """A conversation as the text that the model continues."""

    text: str
    literal: list[TextRange]
    """Where the text spells a control token that must not become that token."""


@functools.lru_cache(maxsize=4)
def template_of(tokenizer: Tokenizer) -> ChatTemplate:
    if not (isinstance(tokenizer, HubTokenizer) and tokenizer.chat_template):
        raise UserError(
            "Rows of messages need a chat template, and this tokenizer has none. To train with "
            "one, add --fdl.chat_template=chatml; or use this model's instruction-tuned version."
        )
    return ChatTemplate(tokenizer)


class ChatTemplate:
    """Renders conversations, and tells how the template frames an answer."""

    def __init__(self, tokenizer: HubTokenizer) -> None:
        import tokenizers

        self.tokenizer = tokenizer
        self._renderer = imports.transformers().TokenizersBackend(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
            chat_template=tokenizer.chat_template,
        )
        arguments = inspect.signature(self._renderer.apply_chat_template).parameters
        self._reserved = {*arguments, *tokenizer.named_tokens, "messages", "conversations"}
        self._reserved.remove("documents")
        self._variables = tokenizer.spec.get("variables", {})
        self._control = tokenizer.control_texts
        self._codes = {text: f"{_SECRET}1{n:07d}" for n, text in enumerate(self._control)}
        self._unit = re.compile(f"{any_of(self._control).pattern}|{_MARKER}|\\w+|.", re.DOTALL)

    def prompt(self, conversation: Conversation, date: str | None) -> Prompt:
        """The text after which the model writes the next answer."""
        # Earlier answers come from the caller too, so they cannot open or close a turn.
        escaped = self.escape(conversation, in_answers=self._turn_markers)
        return self.unescape(self.render(escaped, date, add_generation_prompt=True))

    def render(
        self, conversation: Conversation, date: str | None, add_generation_prompt: bool = False
    ) -> str:
        """`date` is the day that the template takes for today; None is the real one."""
        for name in {*self._variables, *conversation.variables} & self._reserved:
            raise UserError(f"chat_template_kwargs cannot set '{name}'.")
        messages = conversation.messages
        if any("tool_calls" in message for message in messages) and self._wants_text_arguments:
            conversation = conversation.with_messages(list(map(_with_text_arguments, messages)))
        return self._render(conversation, date, add_generation_prompt)

    def escape(self, conversation: Conversation, in_answers: Iterable[str] = ()) -> Conversation:
        """Replaces the control tokens in users' and tools' text with codes. An answer keeps its
        own, such as `<think>`, and a system prompt those that are not special."""
        everything = any_of(self._control)
        special = any_of(self.tokenizer.special_texts)
        patterns = {"assistant": any_of(tuple(in_answers)), "system": special}

        def replace(value: Any, pattern: re.Pattern[str]) -> Any:
            if isinstance(value, str):
                return pattern.sub(lambda found: self._codes[found[0]], value)
            if isinstance(value, dict):
                return {replace(k, pattern): replace(v, pattern) for k, v in value.items()}
            return [replace(item, pattern) for item in value] if isinstance(value, list) else value

        try:
            return Conversation(
                [replace(m, patterns.get(m["role"], everything)) for m in conversation.messages],
                replace(conversation.tools, everything),
                replace(conversation.variables, everything),
            )
        except RecursionError:
            raise UserError("The conversation is nested too deeply.") from None

    def unescape(self, rendered: str) -> Prompt:
        """Puts the escaped tokens' text back, and notes where it must stay plain text."""
        pieces, literal, length = _ESCAPED.split(rendered), [], 0
        for index, piece in enumerate(pieces):
            if index % 2:
                pieces[index] = piece = self._control[int(piece)]
                literal.append((length, length + len(piece)))
            length += len(piece)
        return Prompt("".join(pieces), literal)

    def units(self, text: str) -> list[str]:
        """`text` in pieces that are matched whole or not at all: markers, words and signs."""
        return self._unit.findall(text)

    def marker_at(self, text: str, index: int) -> str:
        """`units(text)[index]` if that is a marker, and otherwise the empty string."""
        unit = (self.units(text) or [""])[index]
        return unit if unit in self._codes or re.fullmatch(_MARKER, unit) else ""

    @functools.cached_property
    def endings(self) -> Endings:
        gap, closing = self._frames
        between, after = self.units(gap), self.units(closing)
        shared: list[str] = []
        for ours, theirs in zip(between, after, strict=False):
            if ours != theirs or (shared and shared[-1] in self.tokenizer.eos_texts):
                break
            shared.append(ours)
        if self._try([_user()]) == self._try([_user()], add_generation_prompt=True):
            # It may always open another turn, which is no part of this one's ending.
            opening = self.units(self._try([_user(PROBE)]).partition(PROBE)[2])
            shared = shared[:1] if shared[:2] == opening[:2] else shared
        last = earlier = "".join(shared).strip()
        if not last and closing.strip():  # The last turn has an ending of its own.
            last, earlier = (self.marker_at(text.lstrip(), 0) for text in (closing, gap))
            earlier = earlier if last else ""
        called = self._try([_user(), {"role": "assistant", "content": "", "tool_calls": [_CALL]}])
        called = called.removesuffix(closing.partition(last)[2] if last else "").rstrip()
        return Endings(last, earlier, self.marker_at(called, -1))

    @functools.cached_property
    def stop(self) -> int | str | None:
        """What ends a generated answer: a token or, if the marker is not one, its text."""
        marker = self.marker_at(self.endings.last, -1)
        return self.tokenizer.added_ids.get(marker, marker or None)

    @functools.cached_property
    def lead(self) -> str:
        """White space that the template, or the tokenizer, puts before an answer."""
        prompt = self._try([_user()], add_generation_prompt=True)
        answered = self._try([_user(), {"role": "assistant", "content": PROBE}])
        before, whole = map(self.tokenizer.decode, self.tokenizer.encode_batch([prompt, answered]))
        lead = whole.removeprefix(before).partition(PROBE)[0]
        return lead if lead.isspace() else ""

    @functools.cached_property
    def _frames(self) -> tuple[str, str]:
        """What follows an answer: up to the next question, and at the end of a conversation."""
        answer = {"role": "assistant", "content": PROBE}
        longer = self._try([_user(), answer, _user(PROBE), answer]).split(PROBE)
        closing = self._try([_user(), answer]).partition(PROBE)[2]
        return longer[1] if len(longer) == 4 else closing, closing

    @functools.cached_property
    def _turn_markers(self) -> list[str]:
        between = set(self.units("".join(self._frames)))
        return [text for text in self._control if text in between]

    @functools.cached_property
    def _wants_text_arguments(self) -> bool:
        """Some templates paste arguments in as they come, and fail on an object or misprint it."""
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        as_object, as_text = (self._try([_user(), c]) for c in (call, _with_text_arguments(call)))
        return '{"a": "b"}' in as_text and (not as_object or "{'a': 'b'}" in as_object)

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Templates that also take images may write only content that comes as a list of parts."""

        def writes(message: Message) -> bool:
            with contextlib.suppress(UserError):
                return PROBE in self._apply(Conversation([message]), None, False)
            return False

        return not writes(_user(PROBE)) and writes(_with_parts(_user(PROBE)))

    def _try(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        try:
            return self._render(Conversation(messages), None, add_generation_prompt)
        except UserError:
            return ""

    def _render(
        self, conversation: Conversation, date: str | None, add_generation_prompt: bool
    ) -> str:
        if self._wants_parts:
            conversation = conversation.with_messages(list(map(_with_parts, conversation.messages)))
        return self._apply(conversation, date, add_generation_prompt)

    def _apply(
        self, conversation: Conversation, date: str | None, add_generation_prompt: bool
    ) -> str:
        variables = self.tokenizer.named_tokens | self._variables | conversation.variables
        try:
            source = self._renderer.get_chat_template(tools=conversation.tools)
            if date:
                source, variables = _FIXED_DATE + source, variables | {"date_parts": _parts(date)}
            return self._renderer.apply_chat_template(
                conversation.messages,
                tools=conversation.tools,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is foreign code, and may raise anything.
            raise UserError(f"The chat template failed: {error!s:.300}") from None


def mark(number: int) -> str:
    """A placeholder that no input can contain, and that differs for each number."""
    return f"{_SECRET}2{number:07d}"


def split_marks(text: str) -> tuple[str, dict[int, list[int]]]:
    """`text` without its marks, and the positions in it at which each mark stood."""
    pieces, length = re.split(rf"{_SECRET}2(\d{{7}})", text), 0
    places = collections.defaultdict(list)
    for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
        length += len(piece)
        places[int(number)].append(length)
    return "".join(pieces[::2]), places


def _user(content: str = "Hello") -> Message:
    return {"role": "user", "content": content}


@functools.lru_cache(maxsize=16)
def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """Matches any of the texts, and prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


@functools.cache
def _parts(date: str) -> dict[str, str]:
    day = datetime.datetime.fromisoformat(date)
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
    return {code: day.strftime(code) for code in codes}


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_text_arguments(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": as_text(call["function"])}
        return call | {"arguments": json.dumps(call.get("arguments", {}), ensure_ascii=False)}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(as_text, calls))} if calls else message
