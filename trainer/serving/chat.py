"""Adapts a chat request's tools and reasoning to the model's chat template."""

import dataclasses
import json
import re
import secrets

from ..core import files
from ..core.protocols import Record
from ..data.text.call_syntax import ID_LENGTH, ID_PATTERN
from ..data.text.chat_template import template_of
from ..data.text.conversation import Conversation, Message
from ..data.text.reply_format import reply_format_of
from ..data.text.schemas import Schema
from ..data.text.tokenizers import Tokenizer
from ..inference.reply_grammar import ReplyRules, reply_grammar
from ..inference.reply_parser import ReplyParser
from ..inference.requests import Request
from .protocol import Chat, Refusal

_NO_PARAMETERS = {"type": "object", "properties": {}}
_PROMPT_END_TOKENS = 64


class ChatTurn:
    """The prompt, the grammar and the parser of the turn that a chat request asks for."""

    def __init__(self, chat: Chat, tokenizer: Tokenizer) -> None:
        self._chat, self._template = chat, template_of(tokenizer)
        self._format, self._functions = reply_format_of(self._template), chat.functions()
        self.may_call = bool(self._functions)
        if chat.tools or any(message.tool_calls for message in chat.messages):
            self._require_calls()

    def row(self) -> Record:
        """The generator's input. With a `tool_choice` of none, the model is shown no tools."""
        [row] = self._chat.prompts()
        names: dict[str, str] = {}
        messages = [self._for_template(each, names) for each in Conversation.of_row(row).messages]
        tools = self._chat.tools if self.may_call else []
        if self._format.needs_full_tools:
            defaults = {"description": "", "parameters": _NO_PARAMETERS}
            tools = [tool | {"function": defaults | tool["function"]} for tool in tools]
        if tools and not self._format.lists_tools:
            messages = self._with_tools_described(messages, tools)
        return row | {"messages": messages, "tools": tools}

    def constrain(self, request: Request) -> Request:
        """Adds the end tokens and markers that the parser needs, and a grammar if one is needed."""
        chat, form, sampling = self._chat, self._format, request.sampling
        tokenizer = self._template.tokenizer
        ending = tokenizer.added_ids.get(form.call_ending)
        if self.may_call and ending is not None and not sampling.ignore_eos:
            sampling.eos_ids = list(dict.fromkeys([*(sampling.eos_ids or ()), ending]))
        elif self.may_call and form.call_ending and not sampling.ignore_eos:
            sampling.stop = [*sampling.stop_strings, form.call_ending]
        request = dataclasses.replace(request, markers=form.markers(self.may_call))

        must_call = chat.tool_choice not in ("auto", "none")
        is_parallel = chat.parallel_tool_calls and isinstance(chat.tool_choice, str)
        strict = {f["name"] for f in self._functions if must_call or f.get("strict")}
        is_limited = self.may_call and not is_parallel and form.calls and form.calls.separator
        in_reasoning, is_closed = self._reasoning_in_prompt(request)
        needs_frame = self.may_call or in_reasoning or form.answer_opens
        if not (strict or is_limited or (sampling.json_schema is not None and needs_frame)):
            return request
        if sampling.min_new_tokens or sampling.banned_tokens:
            message = "Tool calls that a grammar enforces take neither min_tokens nor logit_bias."
            raise Refusal(400, message, "tools")
        rules = ReplyRules(
            self._schemas(),
            strict,
            must_call,
            is_parallel,
            sampling.json_schema,
            in_reasoning,
            may_reason=self.may_call and not is_closed,
        )
        grammar = reply_grammar(form, rules, self._template, sampling)
        return dataclasses.replace(request, grammar=grammar)

    def parser(self, request: Request) -> ReplyParser | None:
        """Each choice needs a new one. None if the reply can have no tool calls or reasoning."""
        if not (self.may_call or self._format.reasoning):
            return None
        return ReplyParser(self._format, self._schemas(), self._reasoning_in_prompt(request)[0])

    def _require_calls(self) -> None:
        form = self._format
        if form.calls:
            return
        cause = "has no place for tools"
        if form.writes_calls:
            cause = "writes tool calls in a syntax that the server cannot read"
        elif form.lists_tools:
            cause = "lists tools, but does not show how to call one"
        field = "tools" if self._chat.tools else "messages"
        raise Refusal(400, f"This model's chat template {cause}.", field)

    def _schemas(self) -> dict[str, Schema]:
        none = _NO_PARAMETERS | {"additionalProperties": False}
        return {each["name"]: each.get("parameters") or none for each in self._functions}

    def _reasoning_in_prompt(self, request: Request) -> tuple[bool, bool]:
        """Whether the prompt ends by opening the reasoning, and whether by closing it."""
        if not (frame := self._format.reasoning):
            return False, False
        end = self._template.tokenizer.spell(request.prompt[-_PROMPT_END_TOKENS:]).rstrip()
        return end.endswith(frame.open), end.endswith(frame.close)

    def _for_template(self, message: Message, names: dict[str, str]) -> Message:
        """The message as this template takes it. `names` maps the ids of earlier tool calls to
        their functions, and gains this message's."""
        form, message = self._format, dict(message)
        if (answered := message.get("tool_call_id")) is not None:
            if answered not in names:
                reason = f"No earlier tool call has the id '{answered:.200}'."
                raise Refusal(400, reason, "messages")
            return {"name": names[answered]} | message | {"tool_call_id": _short_id(answered)}
        if calls := message.pop("tool_calls", None):
            assert form.calls
            if len(calls) > 1 and form.calls.separator is None:
                reason = "This model's chat template takes one tool call in a turn."
                raise Refusal(400, reason, "messages")
            if not all(isinstance(call["function"]["arguments"], dict) for call in calls):
                raise Refusal(400, "A tool call's arguments must be a JSON object.", "messages")
            names |= {call["id"]: call["function"]["name"] for call in calls}
            if form.writes_calls:
                message["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in calls]
            else:
                written = form.calls.write([call["function"] for call in calls])
                message["content"] = _lines(message["content"], written)
        if reasoning := message.pop("reasoning_content", None):
            if calls and form.has_one_text_with_calls:
                reasoning, message["content"] = _lines(reasoning, message["content"]), ""
            message |= dict.fromkeys(["reasoning_content", form.reasoning_key], reasoning)
        return message

    def _with_tools_described(self, messages: list[Message], tools: list[Record]) -> list[Message]:
        """DeepSeek-V3's templates write calls and results, and leave the tools to the caller."""
        assert self._format.calls
        # A system prompt may hold control tokens, but a tool's description stays text.
        escaped = self._template.escape(Conversation([], tools)).tools or []
        example = {"name": "function_name", "arguments": {"key": "value"}}
        text = _lines(
            "You can call these functions:",
            *(json.dumps(tool["function"], ensure_ascii=False) for tool in escaped),
            "A call is written like this:",
            self._format.calls.write([example]),
        )
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        return [{"role": "system", "content": text}, *messages]


def new_call_id() -> str:
    return secrets.token_hex(ID_LENGTH)[:ID_LENGTH]


def _short_id(given: str) -> str:
    return given if re.fullmatch(ID_PATTERN, given) else files.digest(given)[:ID_LENGTH]


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
