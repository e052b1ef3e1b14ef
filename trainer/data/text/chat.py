"""Where each answer lies in a rendered conversation.

The text of a message is never searched for. The template is run again with marks in the other
messages, which shows where those went. An answer starts where the generation prompt would end,
and runs through the last end marker before the next message.
"""

import collections
import dataclasses
import json
import os
import re
from typing import NamedTuple

from ...core.errors import UserError
from .chat_template import PROBE, ChatTemplate, mark, split_marks
from .conversation import REASONING_KEYS, Conversation, Message
from .tokenizers import TextRange


class Rendered(NamedTuple):
    """A whole conversation as text, with the ranges that are scored."""

    text: str
    answers: list[TextRange]
    """Each scored turn, with its end marker."""
    literal: list[TextRange]
    left_out: set[str]
    """What the conversation has and the template does not write, in words."""


def render_with_answers(template: ChatTemplate, conversation: Conversation) -> Rendered:
    turns = _Turns(template, template.escape(conversation))
    answers, left_out = [], turns.left_out()
    for message, (start, end) in turns.answers():
        if message.get("weight", 1):
            answers.append((start, end))
            left_out |= _left_out_of(message, turns.text[start:end])
    # Codes are longer than the tokens that they stand for, so the spans move as those return.
    marked, last = list[str](), 0
    for number, place in enumerate(edge for span in answers for edge in span):
        marked += turns.text[last:place], mark(number)
        last = place
    places = split_marks(template.unescape("".join(marked)).text)[1]
    text, literal = template.unescape(turns.text)
    moved = [(places[2 * n][0], places[2 * n + 1][0]) for n in range(len(answers))]
    return Rendered(text, moved, literal, left_out)


class _Turns:
    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template, self._conversation = template, conversation
        self._messages = conversation.messages
        self.text = self._render(self._messages)
        self._contents = self._locate_contents()
        self._written = [
            index
            for index, message in enumerate(self._messages)
            if message["role"] == "assistant" or index in self._contents
        ]
        self._tails: dict[tuple[str, ...], list[str]] = {}

    def answers(self) -> list[tuple[Message, TextRange]]:
        found, anchor, after = [], -1, 0
        for index, message in enumerate(self._messages):
            if message["role"] == "assistant":
                start = self._start(index, anchor, after)
                anchor, after = index, self._end(index, start)
                found.append((message, (start, after)))
            elif index in self._contents and self._contents[index][1] >= after:
                anchor, after = index, self._contents[index][1]
        return found

    def left_out(self) -> set[str]:
        found = {
            f"turns of the role '{message['role']:.40}'"
            for index, message in enumerate(self._messages)
            if message["role"] != "assistant" and message["content"].strip()
            if index not in self._contents
        }
        if self._conversation.tools:
            without = dataclasses.replace(self._conversation, tools=None)
            if self._template.render(without, self._template.tokenizer.date) == self.text:
                found.add("the tools")
        return found

    def _start(self, index: int, anchor: int, after: int) -> int:
        """`anchor` is the message before, whose text ends at `after`."""
        if anchor < 0:
            return self._require_place(index)
        roles = tuple(message["role"] for message in self._messages[anchor:index])
        if roles not in self._tails:
            prompt = self._render(self._with_probe(anchor)[:index], add_generation_prompt=True)
            tail = prompt.rpartition(PROBE)[2]
            if roles[0] == "assistant":  # Its ending lies before `after`.
                tail = self._without_ending(tail)
            self._tails[roles] = self._template.units(tail)
        # A prompt may go further than this answer does, as when it opens the reasoning.
        for unit in self._tails[roles]:
            if not self.text.startswith(unit, after):
                break
            after += len(unit)
        return after

    def _end(self, index: int, start: int) -> int:
        following = next((n for n in self._written if n > index), None)
        starts = [first for first, _ in self._contents.values() if first >= start]
        if following and following not in self._contents:
            starts.append(max(start, self._require_place(following)))
        bound, endings = min(starts, default=len(self.text)), self._template.endings
        markers = {endings.last, endings.earlier}
        markers |= {endings.after_call} if "tool_calls" in self._messages[index] else set()
        found = [(self.text.rfind(m, start, bound), len(m)) for m in markers if m]
        end = max((at + length for at, length in found if at >= 0), default=None)
        if end is None:
            end = start + len(self.text[start:bound].removesuffix(self._header(index)).rstrip())
        if not endings.last:  # Some models end a turn by opening the next, with an EOS of theirs.
            opening = self._template.units(self.text[end:bound])[:1]
            end += sum(len(unit) for unit in opening if unit in self._template.tokenizer.eos_texts)
        return end

    def _header(self, index: int) -> str:
        """What stands between a plain answer at `index` and the next message's text."""
        messages = self._with_probe(index)[: index + 1]
        messages += self._with_probe(index + 1)[index + 1 : index + 2]
        try:
            return self._render(messages).split(PROBE)[1]
        except UserError, IndexError:
            return ""

    def _without_ending(self, text: str) -> str:
        endings = self._template.endings
        ending = next((e for e in (endings.earlier, endings.last) if e and e in text), "")
        return text.partition(ending)[2] if ending else text

    def _locate_contents(self) -> dict[int, TextRange]:
        """One run with marks usually finds them all. A message that the template treats
        otherwise once it is marked takes a run of its own."""
        others = [n for n, message in enumerate(self._messages) if message["role"] != "assistant"]
        spans = self._marked(others, trimmed=False) or self._marked(others, trimmed=True)
        found = {index: spans.get(index) or self._place(index) for index in others}
        return {index: span for index, span in found.items() if span}

    def _marked(self, indices: list[int], trimmed: bool) -> dict[int, TextRange]:
        """Equal messages get equal marks, since a template may compare them."""
        alike: dict[str, list[int]] = collections.defaultdict(list)
        for index in indices:
            alike[repr(self._messages[index])].append(index)
        marked = list(self._messages)
        for number, group in enumerate(alike.values()):
            content = marked[group[0]]["content"]
            if content.strip():
                before, body, after = content.partition(content.strip() if trimmed else content)
                content = before + mark(2 * number) + body + mark(2 * number + 1) + after
                for index in group:
                    marked[index] = marked[index] | {"content": content}
        text, places = split_marks(self._render(marked))
        return {
            index: (start, end)
            for number, group in enumerate(alike.values())
            if text == self.text
            and len(places[2 * number]) == len(places[2 * number + 1]) == len(group)
            for index, start, end in zip(
                group, places[2 * number], places[2 * number + 1], strict=True
            )
        }

    def _place(self, index: int) -> TextRange | None:
        """What changes when a probe stands in for this message."""
        before, probe, after = self._render(self._with_probe(index)).partition(PROBE)
        start = len(os.path.commonprefix([before, self.text]))  # noqa: RUF071
        end = len(self.text) - len(os.path.commonprefix([after[::-1], self.text[::-1]]))  # noqa: RUF071
        message = self._messages[index]
        if start < len(before) and message["role"] != "assistant":  # Earlier turns changed too.
            start = max(start, end - len(message["content"]))
        return (start, max(start, end)) if probe else None

    def _require_place(self, index: int) -> int:
        if place := self._place(index):
            return place[0]
        raise UserError(f"The chat template does not write turn {index + 1}.")

    def _with_probe(self, index: int) -> list[Message]:
        def probe(message: Message) -> Message:
            kept = {"role": "assistant"} if message["role"] == "assistant" else message
            return kept | {"content": PROBE}

        return [probe(each) if n == index else each for n, each in enumerate(self._messages)]

    def _render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        conversation = self._conversation.with_messages(messages)
        date = self._template.tokenizer.date
        return self._template.render(conversation, date, add_generation_prompt)


def _left_out_of(message: Message, scored: str) -> set[str]:
    """Only for telling the user; the mask does not depend on it."""

    def is_written(text: str) -> bool:
        return all(word in scored for word in set(re.sub(r"<[^<>]*>|\W", " ", text).split()))

    reasoning, _, answer = message["content"].rpartition("</think>")
    reasoning = " ".join([reasoning, *(str(message.get(key, "")) for key in REASONING_KEYS)])
    calls = [call.get("function", call) for call in message.get("tool_calls", ())]
    written = {
        "the reasoning": is_written(reasoning),
        "the text of answers": is_written(answer),
        "the tool calls": all(
            is_written(str(call.get("name", "")))
            or is_written(json.dumps(call.get("arguments") or call, ensure_ascii=False))
            for call in calls
            if isinstance(call, dict)
        ),
    }
    return {what for what, is_there in written.items() if not is_there}
