"""Other trainers' forms of row, and the user's own `row_template`, as meshloop's fields."""

import string
from collections.abc import Mapping
from typing import Any

from ...core.errors import UserError
from .fields import Cell, json_field, text_field

Fields = dict[str, Any]
ALPACA = ("instruction", "output", "input", "system", "history")
SHAREGPT = ("conversations", "conversation")


def from_alpaca(row: Fields, as_chat: bool) -> Fields:
    """Without an `output`, the result is a prompt alone."""
    system, instruction, given = (
        text_field(row, name) if name in row else "" for name in ("system", "instruction", "input")
    )
    question = "\n\n".join(filter(str.strip, (instruction, given)))
    history = json_field(row, "history")
    answer = {"completion": text_field(row, "output")} if "output" in row else {}
    if not as_chat:
        if history:
            raise UserError("a row with a history needs a chat template. Set --fdl.chat_template.")
        return {"prompt": "\n\n".join(filter(str.strip, (system, question))) + "\n", **answer}
    turns = _system(row)
    for pair in history if isinstance(history, list) else filter(None, [history]):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise UserError("history must be a list of [question, answer] pairs.")
        turns += _turn("user", pair[0]), _turn("assistant", pair[1])
    turns.append(_turn("user", question))
    return {"messages": turns + [_turn("assistant", text) for text in answer.values()]}


def from_sharegpt(row: Fields) -> Fields:
    """The turns keep `from` and `value`, which `Conversation.of_row` translates."""
    turns = json_field(row, next(name for name in SHAREGPT if name in row))
    if not isinstance(turns, list):
        raise UserError("conversations must be a list of objects with 'from' and 'value'.")
    has_own = any(isinstance(t, dict) and "system" in (t.get("from"), t.get("role")) for t in turns)
    return {"messages": turns if has_own else _system(row) + turns}


def with_joined_turns(fields: Fields) -> Fields:
    """A prompt that is a list of messages, and its completion, are one conversation in which only
    the completion is scored."""
    prompt = messages_in(fields, "prompt")
    if prompt is None:
        return fields
    turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
    rest = {name: value for name, value in fields.items() if name not in ("prompt", "completion")}
    if "completion" not in fields:
        return {"messages": prompt} | rest
    answer = messages_in(fields, "completion") or [
        _turn("assistant", text_field(fields, "completion"))
    ]
    return rest | {"messages": turns + answer}


def messages_in(fields: Fields, name: str) -> list[Fields] | None:
    value = fields.get(name)
    if isinstance(value, Cell) and value.lstrip().startswith("[{"):
        try:
            value = json_field(fields, name)
        except UserError:
            return None
    if (
        isinstance(value, list)
        and value
        and all(isinstance(x, dict) and "role" in x for x in value)
    ):
        return value
    return None


def _turn(role: str, content: Any) -> Fields:
    return {"role": role, "content": content}


def _system(row: Fields) -> list[Fields]:
    text = text_field(row, "system") if "system" in row else ""
    return [_turn("system", text)] if text.strip() else []


class RowTemplate:
    """Makes fields from format strings over a row's columns, such as `{question}` or `{a[0]}`."""

    def __init__(self, forms: Mapping[str, str]) -> None:
        self._pieces = {field: _parsed(field, form) for field, form in forms.items()}
        self.fields = set(forms)
        self.columns = {path[0] for own in self._pieces.values() for _, path in own if path}

    def apply(self, row: Fields) -> Fields:
        """`row` has its columns in lower case, and a null counts as empty."""
        if lacking := sorted(self.columns - row.keys()):
            raise UserError(f"row_template names '{lacking[0]}', but the row has {list(row)[:30]}.")
        return {field: _filled(pieces, row) for field, pieces in self._pieces.items()}


def _parsed(field: str, form: str) -> list[tuple[str, list[str]]]:
    """Each literal text, and the column and the keys that follow it."""
    try:
        parts = list(string.Formatter().parse(form.replace("\\n", "\n")))
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise ValueError("braces must hold a column's name and no more")
    except ValueError as error:
        raise UserError(f"row_template's {field}: {error}. Write a literal brace twice.") from None
    paths = [name.replace("]", "").split("[") if name else [] for _, name, _, _ in parts]
    paths = [[column.strip().lower() for column in path[:1]] + path[1:] for path in paths]
    return [(part[0], path) for part, path in zip(parts, paths, strict=True)]


def _filled(pieces: list[tuple[str, list[str]]], row: Fields) -> Any:
    """A form that is one column alone gives its value as it is, such as a list of choices."""

    def value_at(path: list[str]) -> Any:
        value = json_field(row, path[0]) if path[1:] else row[path[0]]
        try:
            for key in path[1:]:
                value = value[int(key)] if isinstance(value, list) else value[key]
        except LookupError, TypeError, ValueError:
            raise UserError(f"row_template: {path[0]} has no [{key}].") from None
        return "" if value is None else value

    if len(pieces) == 1 and not pieces[0][0]:
        return value_at(pieces[0][1])
    return "".join(
        text + (text_field({path[0]: value_at(path)}, path[0]) if path else "")
        for text, path in pieces
    )
