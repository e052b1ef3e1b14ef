"""Splits a reply into reasoning, answer and tool calls, with the same result for any chunking."""

import collections
import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from ..data.text.call_syntax import Functions, ToolCall
from ..data.text.chat_template import any_of
from ..data.text.cursor import Cursor
from ..data.text.reply_format import ReplyFormat

_Part = Literal["reasoning", "content"]
# Each attempt may read to the end of the reply, so this limit keeps the time linear.
_MAX_MALFORMED_CALLS = 16
_SPACE = re.compile(r"\s*")


class Parts(NamedTuple):
    """The text and the calls that each part of a reply has gained."""

    reasoning: str
    content: str
    calls: list[ToolCall]


class ReplyParser:
    """Text is passed on as soon as it cannot be a marker. From the first sign of a call it is
    held to the reply's end, since a call that turns out malformed or cut off stays text.

    Line breaks between a marker and text belong to the template, and are dropped.
    """

    def __init__(self, form: ReplyFormat, functions: Functions, in_reasoning: bool) -> None:
        """`in_reasoning` tells that the prompt has opened the reasoning."""
        self._syntax, self._functions = form.calls if functions else None, functions
        self._close = [form.reasoning.close] if form.reasoning else []
        self._answer_close = self._close if form.answer_opens else []
        self._opens: dict[str, _Part | None] = dict.fromkeys(form.answer_opens, "content")
        self._opens |= dict.fromkeys(filter(None, [*self._close, form.header]))
        if form.reasoning:
            self._opens[form.reasoning.open] = "reasoning"
        self._call_starts = self._syntax.starts(functions) if self._syntax else []

        self._part: _Part | None = "reasoning" if in_reasoning else None
        """None between parts."""
        self._after_marker, self._awaits_end, self._malformed = in_reasoning, False, 0
        self._held: list[str] = []
        self._space: list[str] = []
        """White space between parts, which is text only if text follows."""
        self._line_breaks: collections.Counter[_Part] = collections.Counter()
        """Line breaks at the end of each part, which are text only if text follows."""
        self._new_text: dict[_Part, list[str]] = {"reasoning": [], "content": []}
        self._calls: list[ToolCall] = []

    def feed(self, text: str, is_last: bool) -> Parts:
        self._held.append(text)
        if is_last or not self._awaits_end:
            cursor = Cursor("".join(self._held))
            while (self._read_part if self._part else self._open_part)(cursor, is_last):
                pass
            self._held = [cursor.text[cursor.at :]]
        if is_last and not self._after_marker:
            part = self._part or "content"
            self._new_text[part] += ["\n" * self._line_breaks[part], *self._space]
        parts = Parts(
            "".join(self._new_text["reasoning"]), "".join(self._new_text["content"]), self._calls
        )
        self._new_text, self._calls = {"reasoning": [], "content": []}, []
        return parts

    def _open_part(self, cursor: Cursor, is_last: bool) -> bool:
        """Like `_read_part`, it returns whether there is more to read now."""
        space = _SPACE.match(cursor.text, cursor.at)
        assert space
        self._space.append(space[0])
        text, cursor.at = cursor.text, space.end()
        starts = [*self._opens, *self._call_starts]
        if cursor.at == len(text) or (not is_last and _may_start(text, cursor.at, starts)):
            return False
        start = max((s for s in starts if text.startswith(s, cursor.at)), key=len, default="")
        if start in self._opens:
            cursor.at += len(start)
            self._pass_marker(self._opens[start])
        elif start and not is_last:
            self._awaits_end = True
            return False
        elif not (start and self._read_calls(cursor)):
            self._part = "content"
            self._emit("".join(self._space))
            self._space = []
        return True

    def _read_part(self, cursor: Cursor, is_last: bool) -> bool:
        closes = markers = self._close if self._part == "reasoning" else self._answer_close
        if self._part == "content" and self._syntax and self._syntax.trigger:
            markers = closes + self._call_starts
        text, at = cursor.text, cursor.at
        found = any_of(tuple(markers)).search(text, at)
        if not found:
            longest = 0 if is_last else max(map(len, markers), default=0)
            last = range(max(at, len(text) - longest), len(text))
            cursor.at = next((n for n in last if _may_start(text, n, markers)), len(text))
            self._emit(text[at : cursor.at])
            return False
        self._emit(text[at : found.start()])
        cursor.at = found.start()
        if found[0] in closes:
            cursor.at = found.end()
            self._pass_marker(None)
        elif not is_last:
            self._awaits_end = True
            return False
        elif not self._read_calls(cursor):
            self._emit(found[0])
            cursor.at = found.end()
        return True

    def _read_calls(self, cursor: Cursor) -> bool:
        assert self._syntax
        calls = self._syntax.read(cursor, self._functions)
        self._calls += calls
        self._malformed += not calls
        if calls:
            self._pass_marker(None)
        if self._malformed == _MAX_MALFORMED_CALLS or (calls and self._syntax.separator is None):
            self._call_starts = []
        return bool(calls)

    def _pass_marker(self, following: _Part | None) -> None:
        self._part, self._after_marker, self._space = following, True, []

    def _emit(self, text: str) -> None:
        assert self._part
        text = text.lstrip("\n") if self._after_marker else text
        if body := text.rstrip("\n"):
            self._new_text[self._part] += ["\n" * self._line_breaks.pop(self._part, 0), body]
            self._after_marker = False
        self._line_breaks[self._part] += len(text) - len(body)


def _may_start(text: str, at: int, markers: Collection[str]) -> bool:
    """Whether more text could complete a marker that starts at `at`."""
    return any(len(text) - at < len(m) and m.startswith(text[at:]) for m in markers)
