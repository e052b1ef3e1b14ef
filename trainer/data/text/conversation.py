"""A row's conversation, checked and put in the form that chat templates expect."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Self

from ...core.errors import UserError
from ..io.fields import json_field

Message = dict[str, Any]
FIELDS = ("tools", "chat_template_kwargs")
"""What a row may have beside `messages`."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
}


@dataclasses.dataclass(frozen=True)
class Conversation:
    """Messages, with the tools and the variables that their template gets."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> Self:
        messages, tools, variables = (json_field(row, name) for name in ("messages", *FIELDS))
        if not (isinstance(messages, list) and messages):
            raise UserError("messages must be a list of objects with a 'role' and 'content'.")
        if tools and not (isinstance(tools, list) and all(isinstance(t, dict) for t in tools)):
            raise UserError("tools must be a list of objects.")
        if variables and not isinstance(variables, dict):
            raise UserError("chat_template_kwargs must be an object.")
        checked = [_message(number, given) for number, given in enumerate(messages, 1)]
        return cls(checked, tools or None, variables or {})

    def with_messages(self, messages: list[Message]) -> Self:
        return dataclasses.replace(self, messages=messages)


def _message(number: int, given: Any) -> Message:
    """A null key counts as absent."""
    if isinstance(given, dict) and given.get("role") is None and "from" in given:
        given = _from_sharegpt(number, given)
    if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
        raise UserError(f"messages: turn {number} must be an object with a text 'role'.")
    message = {key: value for key, value in given.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
            raise UserError(f"messages: the tool_calls of turn {number} must be a list of objects.")
        message["tool_calls"] = [_with_parsed_arguments(number, call) for call in calls]
    may_be_empty = calls or any(key in message for key in REASONING_KEYS)
    content = message.get("content", "" if may_be_empty else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"messages: turn {number} needs text as its 'content'.")
    weight, allowed = message.get("weight", 0), (0, 1) if given["role"] == "assistant" else (0,)
    if weight not in allowed:
        raise UserError(
            f"messages: turn {number} has the weight {weight!r:.20}. An assistant's turn may have "
            "0 or 1, and no other turn is scored."
        )
    return message | {"content": content}


def _from_sharegpt(number: int, turn: Message) -> Message:
    speaker = str(turn["from"]).lower()
    if speaker not in _ROLES:
        raise UserError(f"turn {number} is from {speaker!r:.40}, not one of {', '.join(_ROLES)}.")
    message = {key: value for key, value in turn.items() if key not in ("from", "value")}
    if speaker != "function_call":
        return message | {"role": _ROLES[speaker], "content": turn.get("value")}
    called = json_field(turn, "value")
    calls = [
        {"type": "function", "function": x}
        for x in (called if isinstance(called, list) else [called])
    ]
    return message | {"role": "assistant", "tool_calls": calls}


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict)
        and part.get("type") in ("text", "input_text", "output_text")
        and isinstance(part.get("text"), str)
    )


def _with_parsed_arguments(number: int, call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's files hold arguments as JSON text, which a template would quote a second time."""
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_parsed_arguments(number, call["function"])}
    if not isinstance(call.get("arguments"), str):
        return call
    try:
        return call | {"arguments": json.loads(call["arguments"] or "{}")}
    except ValueError, RecursionError:
        raise UserError(
            f"messages: a tool call's arguments in turn {number} are not JSON."
        ) from None
