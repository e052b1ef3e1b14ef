"""The ways in which chat templates write tool calls, and how to read each back.

A reader raises ValueError where the text does not fit. White space between markers is free.
"""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...core.errors import UserError
from .chat_template import mark
from .cursor import KEY, Cursor, loose
from .schemas import JSON_TYPES, Schema, branches, properties_of

Functions = Mapping[str, Schema]
"""The schema of each function's arguments, by its name."""
NAME, ID = mark(0), "call12345"
"""Stand for a function's name and a call's id inside a template's fixed text."""
ID_LENGTH = 9  # Mistral's templates take no other ids than nine letters or digits.
ID_PATTERN = f"[a-zA-Z0-9]{{{ID_LENGTH}}}"
FUNCTION_NAME = r"[\w.\-]{1,128}"


class ToolCall(NamedTuple):
    """A function's name, and its arguments as JSON text."""

    name: str
    arguments: str


class Frame(NamedTuple):
    """The fixed text on both sides of something."""

    open: str
    close: str


@dataclasses.dataclass(frozen=True)
class JsonCall:
    """One JSON object holds the name and the arguments, as in Qwen, Llama 3 and Mistral Nemo."""

    before_name: str
    after_name: str
    after_arguments: str
    """These three spell the object as the template does. Any order of its keys is read."""
    tail: str

    def read(self, cursor: Cursor, functions: Functions) -> tuple[str, Any]:
        fields = cursor.json_object()
        name, arguments = fields.pop("name", None), fields.pop("arguments", None)
        if arguments is None:
            arguments = fields.pop("parameters", None)
        if not (isinstance(name, str) and name in functions and fields.keys() <= {"id", "type"}):
            raise ValueError("This object is no call.")
        cursor.expect(self.tail)
        return name, arguments

    def write(self, name: str, arguments: str) -> str:
        return (
            self.before_name + name + self.after_name + arguments + self.after_arguments + self.tail
        )

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.tail,)


@dataclasses.dataclass(frozen=True)
class JsonArguments:
    """The name, then the arguments as JSON, as in DeepSeek-V3, gpt-oss and newer Mistrals."""

    after_name: tuple[str, ...]
    """The spellings of the text between the name and the arguments. The first is the template's."""
    tail: str

    def read(self, cursor: Cursor, functions: Functions) -> tuple[str, Any]:
        name = _read_name(cursor, functions)
        cursor.expect(*(text.replace(NAME, name) for text in self.after_name))
        arguments = cursor.json_object()
        cursor.expect(self.tail)
        return name, arguments

    def write(self, name: str, arguments: str) -> str:
        return name + self.after_name[0].replace(NAME, name) + arguments + self.tail

    @property
    def texts(self) -> tuple[str, ...]:
        return (*self.after_name, self.tail)


@dataclasses.dataclass(frozen=True)
class KeywordArguments:
    """The name, then each key and its value: in tags, as in Qwen3-Coder, or as in Python."""

    empty: str
    """All that follows the name in a call without arguments."""
    first: str
    """Between the name and the first key."""
    between: str
    tail: str
    strings: tuple[Frame, ...]
    """Around a string that is written unescaped. The last is the usual one."""
    other: Frame
    """Around any other value. Both kinds of frame start where the key ends."""

    def read(self, cursor: Cursor, functions: Functions) -> tuple[str, Any]:
        name, arguments = _read_name(cursor, functions), dict[str, Any]()
        if cursor.skip(self.empty.replace(NAME, name)):
            return name, arguments
        cursor.expect(self.first.replace(NAME, name))
        while True:
            key = cursor.take(self._key).strip()
            arguments[key] = self._value(cursor, functions[name], key)
            if cursor.skip(self.tail):
                return name, arguments
            cursor.expect(self.between)

    @property
    def texts(self) -> tuple[str, ...]:
        frames = (text for frame in (*self.strings, self.other) for text in frame)
        return (self.empty, self.first, self.between, self.tail, *frames)

    @functools.cached_property
    def _key(self) -> str:
        return f"{KEY}(?={'|'.join(loose(f.open) for f in (*self.strings, self.other))})"

    def _value(self, cursor: Cursor, schema: Schema, key: str) -> Any:
        for frame in self.strings:
            if cursor.skip(frame.open):
                # A string may hold its own closing text, unless the call goes on from there.
                goes_on = rf"{loose(self.tail)}|{loose(self.between)}\s*+{self._key}"
                text = cursor.until(f"{re.escape(frame.close.strip())}(?={goes_on})")
                text = text.removeprefix(frame.open.removeprefix(frame.open.rstrip()))
                text = text.removesuffix(frame.close.removesuffix(frame.close.lstrip()))
                return _typed(text, schema, key) if frame == self.other else text
        cursor.expect(self.other.open)
        # Gemma 4 quotes strings with a token, inside lists and objects too.
        quotes = (f.close for f in self.strings if f.open.endswith(f.close) and len(f.close) > 1)
        value = cursor.literal(next(quotes, ""))
        cursor.expect(self.other.close)
        return value


@dataclasses.dataclass(frozen=True)
class CallSyntax:
    """A turn's calls: an opening, one body or several with separators, and a closing."""

    opens: tuple[str, ...]
    """The spellings of the opening. The first is the template's."""
    body: JsonCall | JsonArguments | KeywordArguments
    separator: str | None
    """None if a turn has one call at most."""
    close: str
    trigger: str
    """The start of the opening, if that is a marker that announces calls anywhere in the text.
    Without one, calls stand only where a part of the reply starts."""

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        """Reads calls until one is malformed, and leaves the cursor before that one."""
        calls, ahead = list[ToolCall](), Cursor(cursor.text, cursor.at)
        with contextlib.suppress(ValueError, RecursionError):
            ahead.expect(*self.opens)
            while True:
                name, arguments = self.body.read(ahead, functions)
                if not isinstance(arguments, dict):
                    break
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                text.encode()  # Raises if an escape gave a lone surrogate.
                calls.append(ToolCall(name, text))
                is_closed = self.close.strip() and ahead.skip(self.close)
                cursor.at = ahead.at
                if is_closed or self.separator is None or not ahead.skip(self.separator):
                    break
        return calls

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """For templates that leave calls to a message's content. Each has a name and arguments."""
        if isinstance(self.body, KeywordArguments):
            raise UserError("This model's chat template has no place for tools.")
        bodies = (
            self.body.write(call["name"], json.dumps(call["arguments"], ensure_ascii=False))
            for call in calls
        )
        return self.opens[0] + (self.separator or "").join(bodies) + self.close

    def starts(self, functions: Functions) -> list[str]:
        """A text that starts with one of these may be a call."""
        if self.trigger:
            return [self.trigger]
        follows = ["{"] if isinstance(self.body, JsonCall) else functions
        return [text.lstrip() + rest for text in self.opens for rest in follows]

    @property
    def texts(self) -> tuple[str, ...]:
        return (*self.opens, *self.body.texts, self.separator or "", self.close)


def _typed(text: str, schema: Schema, key: str) -> Any:
    """Where "7" and 7 are written alike, only the schema tells them apart."""
    allowed = [branch.get("type") for branch in branches(properties_of(schema).get(key), schema)]
    with contextlib.suppress(ValueError):
        cursor = Cursor(text.rstrip())
        value = cursor.literal("")
        fits = JSON_TYPES[type(value)] in allowed or (type(value) is int and "number" in allowed)
        if cursor.at == len(cursor.text) and not isinstance(value, str):
            return value if fits or "string" not in allowed else text
    return text


def _read_name(cursor: Cursor, functions: Functions) -> str:
    if (name := cursor.take(FUNCTION_NAME)) not in functions:
        raise ValueError("No such function was offered.")
    return name
