"""How a chat template frames reasoning, an answer and tool calls, learnt by rendering probes."""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
from typing import Any

from ...core.errors import UserError
from .call_syntax import (
    ID,
    NAME,
    CallSyntax,
    Frame,
    JsonArguments,
    JsonCall,
    KeywordArguments,
)
from .chat_template import ChatTemplate, mark
from .conversation import REASONING_KEYS, Conversation, Message
from .cursor import Cursor

_OTHER_NAME, _QUESTION, _ANSWER, _THOUGHT, _KEY, _OTHER_KEY, _VALUE = map(mark, range(2, 9))
_AWKWARD = "\"'\\\n<"
_THINK = Frame("<think>", "</think>")
# Two syntaxes that no probe shows. SmolLM3's template only asks for this one in its instructions.
_HERMES = CallSyntax(
    ("<tool_call>\n",),
    JsonCall('{"name": "', '", "arguments": ', "}", "\n</tool_call>"),
    "\n<tool_call>\n",
    "",
    "<tool_call>",
)
# DeepSeek's first templates write this one only beside a null content, which Transformers drops.
_DEEPSEEK = CallSyntax(
    ("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>",),
    JsonArguments(("\n```json\n",), "\n```<｜tool▁call▁end｜>"),
    "\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁calls▁begin｜>",
)


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    """The fixed text around each part of an assistant's turn."""

    reasoning: Frame | None = None
    reasoning_key: str = REASONING_KEYS[0]
    """Where the template looks for a message's reasoning."""
    answer_opens: tuple[str, ...] = ()
    """What opens the answer in templates, such as gpt-oss's, that write each part as a message of
    its own. They close it as they close the reasoning."""
    header: str = ""
    """What those templates write between two parts."""
    calls: CallSyntax | None = None
    call_ending: str = ""
    """The marker that ends a turn of calls."""
    lists_tools: bool = False
    writes_calls: bool = False
    """If not, earlier calls have to be written into a message's content."""
    needs_full_tools: bool = False
    """The template fails on a function without a description or parameters."""
    has_one_text_with_calls: bool = False
    """Beside calls, the template takes reasoning or an answer, and writes either as reasoning."""

    def markers(self, with_calls: bool) -> tuple[str, ...]:
        """All the fixed text that a parser must see."""
        calls = self.calls.texts if self.calls and with_calls else ()
        texts = (*(self.reasoning or ()), *self.answer_opens, self.header, *calls)
        return tuple(filter(None, texts))


@functools.lru_cache(maxsize=4)
def reply_format_of(template: ChatTemplate) -> ReplyFormat:
    return _Prober(template).format


class _Prober:
    """Renders turns whose parts are unique marks, and reads off the fixed text around each."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._prompt = self._turn(None)
        self.format = ReplyFormat()
        self._learn_reasoning()
        self._learn_calls()
        if self.format.answer_opens[:1] == ("<|channel|>final<|message|>",):
            self.format = _with_harmony_variants(self.format)

    def _learn_reasoning(self) -> None:
        # Some templates write reasoning only beside calls.
        for rest, key in itertools.product(({"content": _ANSWER}, _calls({})), REASONING_KEYS):
            before, found, after = self._turn(rest | {key: _THOUGHT}).partition(_THOUGHT)
            closing = self._template.marker_at(after.lstrip(), 0)
            units = self._template.units(before)
            marked = [n for n, unit in enumerate(units) if self._template.marker_at(unit, 0)]
            if not (found and closing and marked):
                continue
            # If the prompt opens the reasoning, the opening is the prompt's last marker.
            opening = self._past_prompt(before).strip() or "".join(units[marked[-1] :]).strip()
            self._update(reasoning=Frame(opening, closing), reasoning_key=key)
            answer_open = self._before_answer({})
            between = after.partition(closing)[2].partition(_ANSWER)[0].strip()
            if answer_open and between.endswith(answer_open):
                self._update(header=between.removesuffix(answer_open).strip())
                opens = (answer_open, self._before_answer(_calls({})))
                self._update(answer_opens=tuple(dict.fromkeys(filter(None, opens))))
            return
        # Others drop reasoning from the turns that they write, or leave it inside the content.
        tokenizer = self._template.tokenizer
        if "think>" in str(tokenizer.chat_template) or _THINK.close in tokenizer.added_ids:
            self._update(reasoning=_THINK)

    def _learn_calls(self) -> None:
        prompt = self._render(None, _tools())
        bare = [{"type": "function", "function": {"name": NAME}}]
        called = self._turn(_calls({}))
        both = _calls({}) | {"content": _ANSWER, self.format.reasoning_key: _THOUGHT}
        self._update(
            lists_tools=NAME in prompt,
            writes_calls=NAME in called,
            needs_full_tools=not self._render(None, bare),
            has_one_text_with_calls=not self._turn(both),
        )
        if self.format.writes_calls:
            ending = self._template.endings.last and self._template.marker_at(called.rstrip(), -1)
            self._update(call_ending=ending)
            with contextlib.suppress(ValueError):  # A syntax that none of the readers fits.
                self._update(calls=self._checked(self._syntax()))
        elif NAME in prompt and re.search(r'<tool_call>\s*\{"name":.*"arguments":', prompt):
            self._update(calls=_HERMES)
        elif _DEEPSEEK.trigger in str(self._template.tokenizer.chat_template):
            self._update(calls=_DEEPSEEK)

    def _syntax(self) -> CallSyntax:
        """From a turn with two calls, or with one if the template takes no more."""
        arguments = {_KEY: int(_VALUE)}
        written = self._written(arguments, arguments) or self._written(arguments)
        opening, after_name = _split(written, NAME)
        before_key, after_key = _split(after_name, _KEY)
        value_open, after_value = _split(after_key, _VALUE)
        tail = end = written.rpartition(_VALUE)[2]
        separator = None
        if _OTHER_NAME in written:
            between = _split(after_value, _OTHER_NAME)[0]
            tail = self._shared(between, end)
            separator = between.removeprefix(tail)
        close = end.removeprefix(tail)

        body: JsonCall | JsonArguments | KeywordArguments
        is_json = re.search(r'\{\s*"$', before_key) and tail.startswith("}")
        after_name = before_key.rpartition("{")[0]
        if is_json and (wrapper := re.search(r'\{[^{}]*"name":\s*"$', opening)):
            inside, outside = _split(tail[1:], "}")
            body = JsonCall(wrapper[0], after_name, inside + "}", outside)
            opening = opening.removesuffix(wrapper[0])
            separator = separator and separator.removesuffix(wrapper[0])
        elif is_json:
            body = JsonArguments((after_name,), tail[1:])
        else:
            body = self._keyword_arguments(before_key, value_open, tail, close)
        trigger = re.match(r"<[^<>]*>?|\[[^\[\]]*\]|", opening)
        return CallSyntax((opening,), body, separator, close, trigger[0] if trigger else "")

    def _keyword_arguments(self, first: str, open_: str, tail: str, close: str) -> KeywordArguments:
        pair = self._written({_KEY: int(_VALUE), _OTHER_KEY: 0})
        between = _split(_split(pair, _VALUE)[1], _OTHER_KEY)[0]
        other = Frame(open_, self._shared(between, tail))
        between, tail = between.removeprefix(other.close), tail.removeprefix(other.close)

        def frame_of(value: str) -> Frame:
            before, after = _split(_split(self._written({_KEY: value}), _KEY)[1], value)
            return Frame(before, after.removesuffix(tail + close))

        strings: tuple[Frame, ...] = ()
        with contextlib.suppress(ValueError):  # It escapes strings, so they read like any value.
            strings = tuple(dict.fromkeys([frame_of(_VALUE + _AWKWARD), frame_of(_VALUE)]))
        empty = _split(self._written({}), NAME)[1].removesuffix(close)
        return KeywordArguments(empty, first, between, tail, strings, other)

    def _checked(self, syntax: CallSyntax) -> CallSyntax:
        """Raises unless awkward arguments survive a round trip through the template."""
        arguments = {"a": f"b{_AWKWARD}c", "d": [1, {"e": True}]}
        names = [NAME] if syntax.separator is None else [NAME, _OTHER_NAME]
        cursor = Cursor(self._written(*[arguments] * len(names)))
        calls = syntax.read(cursor, {name: {} for name in names})
        if calls != [(n, json.dumps(arguments)) for n in names] or cursor.text[cursor.at :].strip():
            raise ValueError("What the template writes does not read back.")
        return syntax

    def _written(self, *arguments: dict[str, Any]) -> str:
        """Calls alone, as the model writes them."""
        text = self._bare(self._turn(_calls(*arguments))).rstrip()
        return text.removesuffix(self.format.call_ending).rstrip()

    def _before_answer(self, message: Message) -> str:
        before, found, _ = self._bare(self._turn(message | {"content": _ANSWER})).partition(_ANSWER)
        return before.strip() if found and NAME not in before else ""

    def _bare(self, turn: str) -> str:
        """Without the prompt, and without empty parts at its start."""
        cursor = Cursor(self._past_prompt(turn))
        while cursor.skip(*self.format.markers(with_calls=False)):
            pass
        return cursor.text[cursor.at :].lstrip()

    def _past_prompt(self, turn: str) -> str:
        return turn.removeprefix(self._shared(self._prompt, turn))

    def _shared(self, one: str, other: str) -> str:
        """Their longest common prefix that does not end inside a marker or a word."""
        pairs = zip(self._template.units(one), self._template.units(other), strict=False)
        return "".join(unit for unit, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))

    def _turn(self, answer: Message | None) -> str:
        """What follows the question: this answer, or else the generation prompt."""
        tools = _tools() if answer and "tool_calls" in answer else None
        return self._render(answer, tools).rpartition(_QUESTION)[2]

    def _render(self, answer: Message | None, tools: list[dict[str, Any]] | None) -> str:
        messages = [{"role": "user", "content": _QUESTION}]
        messages += [{"role": "assistant", "content": ""} | answer] if answer else []
        try:
            return self._template.render(Conversation(messages, tools), None, not answer)
        except UserError:
            return ""

    def _update(self, **learnt: Any) -> None:
        self.format = dataclasses.replace(self.format, **learnt)


def _with_harmony_variants(learnt: ReplyFormat) -> ReplyFormat:
    """gpt-oss also writes forms that its template does not: a remark before a call, the
    recipient after the channel, and the arguments' type behind a marker or not at all."""
    calls = learnt.calls
    if calls and isinstance(calls.body, JsonArguments):
        opens = [f"<|channel|>{name} to=functions." for name in ("commentary", "analysis")]
        after_name = [
            f"{channel}{kind}<|message|>"
            for channel in ("<|channel|>commentary", "")
            for kind in (" json", " <|constrain|>json", "<|constrain|>json", "")
        ]
        body = dataclasses.replace(calls.body, after_name=tuple(after_name))
        calls = dataclasses.replace(calls, opens=(*calls.opens, *opens), body=body)
    answer_opens = (*learnt.answer_opens, "<|channel|>commentary<|message|>")
    return dataclasses.replace(learnt, calls=calls, answer_opens=answer_opens)


def _tools() -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
    described = {"description": "A", "parameters": parameters}
    return [{"type": "function", "function": {"name": n} | described} for n in (NAME, _OTHER_NAME)]


def _calls(*arguments: dict[str, Any]) -> Message:
    names = (NAME, _OTHER_NAME)
    functions = ({"name": n, "arguments": a} for n, a in zip(names, arguments, strict=False))
    return {"tool_calls": [{"id": ID, "type": "function", "function": f} for f in functions]}


def _split(text: str, probe: str) -> tuple[str, str]:
    before, after = text.split(probe, 1)
    return before, after
