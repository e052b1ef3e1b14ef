"""Matches a file's column names to the fields that meshloop reads."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...core.errors import UserError, nearest, unknown
from . import formats

Row = tuple[str, dict[str, Any]]
"""Where the row stands, for messages, and its fields."""

_ALL_FIELDS = {
    "text",
    "prompt",
    "completion",
    "messages",
    "choices",
    "chosen",
    "rejected",
    "margin",
    "label",
    "id",
    "reference",
    "image",
    "tools",
    "chat_template_kwargs",
}
IGNORE = "ignore"
_PART_OF_A_PROMPT = {"input", "context", "system", "system_prompt", "instruction", "history"}
_A_WHOLE_PROMPT = {"question", "query", "problem", "instruction", "input"}
_OTHER_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop_sequences": "stop",
}
_OTHER_SETTINGS = {"max_length", "do_sample", "logit_bias", "response_format", "best_of"}


class Columns:
    """Names match whatever their letter case and surrounding spaces."""

    def __init__(
        self,
        shapes: Sequence[Sequence[str]],
        optional: Iterable[str],
        renames: Mapping[str, str],
        keep_others: bool = False,
        template: Mapping[str, str] | None = None,
        as_chat: bool = False,
        takes_incomplete_rows: bool = False,
    ) -> None:
        """A row needs all the fields of one of `shapes` or, where it may be incomplete, any known
        field. `renames` maps columns to fields, and `template` fields to format strings.
        Instructions become conversations if `as_chat`."""
        self._takes_incomplete_rows = takes_incomplete_rows
        self.shapes, self._keeps_others = shapes, keep_others
        self.fields = {*optional, *(field for shape in shapes for field in shape)}
        known = self.fields | _ALL_FIELDS | {IGNORE}
        renamed = {}
        for column, field in renames.items():
            if field not in known and column in known:
                column, field = field, column
            if field not in known:
                raise UserError(
                    f"columns maps '{column}' to '{field}', which is not one of {sorted(known)}."
                )
            renamed[column.strip().lower()] = field
        self._ignored = {column for column, field in renamed.items() if field == IGNORE}
        own_names = {field: field for field in self.fields} | _OTHER_NAMES
        own_names = {c: field for c, field in own_names.items() if field not in renamed.values()}
        self._suspect = functools.lru_cache(maxsize=1024)(self._is_suspect)
        self._field_of = {c: f for c, f in (own_names | renamed).items() if f in self.fields}
        for field in template or ():
            if field not in _ALL_FIELDS:
                raise unknown("field in row_template", field, _ALL_FIELDS)
            if field in renamed.values():
                raise UserError(f"columns and row_template both give '{field}'. Leave one out.")
        self._template = formats.RowTemplate(
            {f: t for f, t in (template or {}).items() if f in self.fields}
        )
        self._as_chat = as_chat
        self._foreign = (
            {*formats.ALPACA, *formats.SHAREGPT} - renamed.keys()
            if "messages" in self.fields
            else set()
        )

    def field_of(self, column: str) -> str | None:
        is_carried = self._keeps_others and column and column not in self.fields
        return self._field_of.get(column.strip().lower(), column if is_carried else None)

    def matters(self, column: str) -> bool:
        is_source = column.strip().lower() in self._foreign | self._template.columns
        return is_source or bool(self.field_of(column)) or self._suspect(column)

    def suffice(self, names: Iterable[str]) -> bool:
        names = list(names)
        lowered, found = {name.strip().lower() for name in names}, set(map(self.field_of, names))
        found |= self._template.fields if self._template.columns <= lowered else set()
        return self._fits(found) or bool(self._form_of(lowered))

    def pick(self, where: str, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row's known fields, without those that are null, or NaN as pandas writes it."""
        present = [name for name, value in row.items() if not _is_null(value)]
        pairs = [(field, row[name]) for name in present if (field := self.field_of(name))]
        fields, used = dict(pairs), set[str]()
        if len(fields) < len(pairs):
            self.refuse_doubles(where, present)
        try:
            if self._template.fields or not self._fits(fields):
                used = self._convert(fields, row)
            if "prompt" in fields and "messages" in self.fields:
                fields = formats.with_joined_turns(fields)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if not (self._fits(fields) or (self._takes_incomplete_rows and fields)):
            raise self.missing(where, present)
        for name in filter(self._suspect, present):
            if name.strip().lower() not in used:
                self._refuse_if_it_matters(where, name, row[name], fields)
        return fields

    def numbered(self, name: str, rows: Iterable[Mapping[str, Any]]) -> Iterator[Row]:
        for number, row in enumerate(rows, 1):
            where = f"{name}, row {number}"
            yield where, self.pick(where, row)

    def _fits(self, fields: Collection[Any]) -> bool:
        return any(all(field in fields for field in shape) for shape in self.shapes)

    def _form_of(self, names: Collection[str]) -> Sequence[str]:
        """Alpaca's or ShareGPT's columns, if a row with these `names` is in that format."""
        found = self._foreign.intersection(names)
        if "instruction" in found and ("output" in found or ("prompt",) in self.shapes):
            return formats.ALPACA
        return (*formats.SHAREGPT, "system") if found.intersection(formats.SHAREGPT) else ()

    def _convert(self, fields: dict[str, Any], row: Mapping[str, Any]) -> set[str]:
        """Adds the fields that `row_template`, Alpaca's or ShareGPT's format gives, and returns
        the columns used. A file with none of the template's columns is read as it is."""
        lowered = {name.strip().lower(): None if _is_null(x) else x for name, x in row.items()}
        template = self._template
        if template.fields and (template.columns & lowered.keys() or not self._fits(fields)):
            fields |= template.apply(lowered)
            if "text" in template.fields:  # Or other fields would go before it.
                for name in {"prompt", "completion", "messages"} - template.fields:
                    fields.pop(name, None)
            return template.columns
        own = {name: x for name, x in lowered.items() if x is not None and name in self._foreign}
        form = () if self._fits(fields) else self._form_of(own)
        if form:
            is_alpaca = form is formats.ALPACA
            fields |= (
                formats.from_alpaca(own, self._as_chat) if is_alpaca else formats.from_sharegpt(own)
            )
        return set(form)

    def _is_suspect(self, column: str) -> bool:
        """Whether an unread column of this name may change what a row means."""
        name = column.strip().lower()
        if name in self._field_of or name in self._ignored:
            return False
        if name in _PART_OF_A_PROMPT or name == "weight":
            return True
        if name in _A_WHOLE_PROMPT and "chosen" in self.fields:
            return True
        settings = self.fields - _ALL_FIELDS
        return bool(settings and (name in _OTHER_SETTINGS or nearest(name, settings, cutoff=0.9)))

    def _refuse_if_it_matters(
        self, where: str, column: str, value: Any, fields: Mapping[str, Any]
    ) -> None:
        name, text = column.strip().lower(), str(value).strip()
        # Data sets often keep the parts beside the whole that was made of them.
        whole = " ".join(str(fields.get(part, "")) for part in ("text", "prompt", "messages"))
        if name == "weight":
            is_scored = "text" in self.fields and "text" not in fields
            matters = is_scored and text not in ("", "1", "1.0")
        elif name in _A_WHOLE_PROMPT and "chosen" in fields and "prompt" not in fields:
            # A pair may do without a prompt, but only if its sides hold that.
            side = fields["chosen"]
            is_text = isinstance(side, str) and not formats.messages_in(dict(fields), "chosen")
            matters = is_text and text not in side
        elif name in _A_WHOLE_PROMPT - _PART_OF_A_PROMPT:
            matters = False
        elif name in _PART_OF_A_PROMPT:
            has_parts = "prompt" in fields and "messages" not in fields
            is_system = name.startswith("system") and "'system'" not in whole.replace('"', "'")
            matters = text not in ("", "[]") and text not in whole
            matters = matters and (has_parts or (is_system and "messages" in fields))
        else:
            matters = bool(text)
        if matters:
            raise UserError(
                f"{where}: meshloop does not read the column '{column}', and the row would mean "
                f"something else without it. Put its content into a column that is read, or add "
                f"--fdl.columns='{{{column}: {IGNORE}}}'."
            )

    def refuse_doubles(self, where: str, names: Iterable[str]) -> None:
        fields = [field for name in names if (field := self.field_of(name))]
        for field in fields:
            if fields.count(field) > 1:
                raise UserError(f"{where}: two columns both mean '{field}'. Rename one.")

    def missing(self, where: str, present: Iterable[str]) -> UserError:
        needed = "; or ".join(" and ".join(shape) for shape in self.shapes)
        return UserError(
            f"{where}: has the columns {[name[:40] for name in present][:30]}, but a row needs "
            f"{needed}.\nMap other names with, for example, "
            "--fdl.columns='{question: prompt, answer: completion}', or use row_template."
        )


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
