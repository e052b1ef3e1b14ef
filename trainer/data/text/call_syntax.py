"""The ways in which chat templates write tool calls, and how to read each back.

A reader raises ValueError where the text does not fit. White space between markers is free.
"""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...core.errors import UserError
from .chat_template import mark

Schema = dict[str, Any]
Functions = Mapping[str, Schema]
"""The schema of each function's arguments, by its name."""
NAME, ID = mark(0), "call12345"
"""Stand for a function's name and a call's id inside a template's fixed text."""
FUNCTION_NAME = r"[\w.\-]{1,128}"
_KEY = r"[^\n<>\"'=(){},]{1,128}?"
_JSON = json.JSONDecoder(strict=False)
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r"\\(?:x\w{2}|U\w{8}|.)|\"", re.DOTALL)
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class ToolCall(NamedTuple):
    """A function's name, and its arguments as JSON text."""

    name: str
    arguments: str


class Frame(NamedTuple):
    """The fixed text on both sides of something."""

    open: str
    close: str


class Cursor:
    """A place in a text, which moves past what is read."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def skip(self, *fixed: str) -> bool:
        """Moves past the first of these texts that comes next."""
        for text in fixed:
            if found := re.compile(_loose(text)).match(self.text, self.at):
                self.at = found.end()
                return True
        return False

    def expect(self, *fixed: str) -> None:
        if not self.skip(*fixed):
            raise ValueError(f"Expected {fixed[0]!r}.")

    def peek(self) -> str:
        return self.take(r"(?=(.))", group=1)

    def take(self, pattern: str, group: int = 0) -> str:
        found = re.compile(rf"\s*+({pattern})", re.DOTALL).match(self.text, self.at)
        if not found:
            raise ValueError(f"Expected {pattern!r}.")
        self.at = found.end()
        return found[group + 1]

    def until(self, pattern: str) -> str:
        """The text before the next match, which is passed too."""
        found = re.compile(pattern).search(self.text, self.at)
        if not found:
            raise ValueError(f"Expected {pattern!r}.")
        text, self.at = self.text[self.at : found.start()], found.end()
        return text

    def json_object(self) -> dict[str, Any]:
        self.take(r"(?=\{)")
        value, self.at = _JSON.raw_decode(self.text, self.at)
        return value

    def literal(self, quote: str) -> Any:
        """A value as JSON or Python writes it, or with bare keys and with strings in `quote`."""
        if quote and self.skip(quote):
            return self.until(re.escape(quote))
        if self.skip("["):
            return [self.literal(quote) for _ in self._items("]")]
        if self.skip("{"):
            return {self._key(quote): self.literal(quote) for _ in self._items("}")}
        if self.peek() in "\"'":
            text = self.take(r"\"(?:[^\"\\]|\\.)*+\"|'(?:[^'\\]|\\.)*+'")[1:-1]
            return _JSON.decode(f'"{_ESCAPE.sub(_as_json_escape, text)}"')
        word = self.take(r"[\w.+\-]++")
        return _JSON.decode(_WORDS.get(word, word))

    def _key(self, quote: str) -> str:
        is_quoted = self.peek() in "\"'" or (quote and self.text.startswith(quote, self.at))
        key = self.literal(quote) if is_quoted else self.take(f"{_KEY}(?=:)")
        self.expect(":")
        return key

    def _items(self, close: str) -> Iterator[None]:
        if self.skip(close):
            return
        yield
        while not self.skip(close):
            self.expect(",")
            yield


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
    """Any one of these."""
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
        return f"{_KEY}(?={'|'.join(_loose(f.open) for f in (*self.strings, self.other))})"

    def _value(self, cursor: Cursor, schema: Schema, key: str) -> Any:
        for frame in self.strings:
            if cursor.skip(frame.open):
                # A string may hold its own closing text, unless the call goes on from there.
                goes_on = rf"{_loose(self.tail)}|{_loose(self.between)}\s*+{self._key}"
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
    """Any one of these."""
    body: JsonCall | JsonArguments | KeywordArguments
    separator: str | None
    """None if a turn has one call at most."""
    close: str
    trigger: str
    """The start of the opening, if that is a marker that announces calls anywhere in the text.
    Without one, calls stand only where a part of the reply starts."""

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        """The calls up to the first that is not well formed, which the cursor stays before."""
        calls, ahead = list[ToolCall](), Cursor(cursor.text, cursor.at)
        with contextlib.suppress(ValueError, RecursionError):
            ahead.expect(*self.opens)
            while True:
                name, arguments = self.body.read(ahead, functions)
                if not isinstance(arguments, dict):
                    break
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                text.encode()  # An escape may have named half a character.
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


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives of a value's schema, each with at most one type."""
    found, pending, seen = list[Schema](), [schema], set[str]()
    while pending:
        one = pending.pop()
        if not isinstance(one, dict):
            found += [] if one is False else [{}]
        elif isinstance(reference := one.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending += [_merged(one, target)] * (reference not in seen)
            seen.add(reference)
        elif isinstance(options := one.get("anyOf", one.get("oneOf")), list):
            pending += [_merged(one, option) for option in options]
        elif isinstance(options := [one["const"]] if "const" in one else one.get("enum"), list):
            found += [{"type": _TYPES[type(value)], "const": value} for value in options]
        elif isinstance(one.get("type"), list):
            found += [one | {"type": kind} for kind in one["type"]]
        else:
            found.append(one)
    return found


def properties_of(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _merged(outer: Schema, inner: Any) -> Any:
    """An alternative, with the keywords that stand beside it."""
    beside = {key: value for key, value in outer.items() if key not in ("$ref", "anyOf", "oneOf")}
    return beside | inner if isinstance(inner, dict) else inner


def _typed(text: str, schema: Schema, key: str) -> Any:
    """Where "7" and 7 are written alike, only the schema tells them apart."""
    allowed = [branch.get("type") for branch in branches(properties_of(schema).get(key), schema)]
    with contextlib.suppress(ValueError):
        cursor = Cursor(text.rstrip())
        value = cursor.literal("")
        fits = _TYPES[type(value)] in allowed or (type(value) is int and "number" in allowed)
        if cursor.at == len(cursor.text) and not isinstance(value, str):
            return value if fits or "string" not in allowed else text
    return text


def _read_name(cursor: Cursor, functions: Functions) -> str:
    if (name := cursor.take(FUNCTION_NAME)) not in functions:
        raise ValueError("No such function was offered.")
    return name


@functools.lru_cache(maxsize=1024)
def _loose(fixed: str) -> str:
    """A pattern for `fixed` with any white space before each of its words and signs."""
    return "".join(rf"\s*+{re.escape(piece)}" for piece in re.findall(r"\w+|\S", fixed))


def _as_json_escape(found: re.Match[str]) -> str:
    escape = found[0]
    if len(escape) > 2:
        return json.dumps(chr(min(int(escape[2:], 16), 0x110000)))[1:-1]
    return {'"': '\\"', "\\'": "'"}.get(escape, escape)
