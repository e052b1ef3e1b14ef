"""Matches a file's column names to the fields that meshloop reads."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...core.errors import UserError, nearest

_ALL_FIELDS = {
    "text",
    "prompt",
    "completion",
    "messages",
    "choices",
    "label",
    "id",
    "reference",
    "image",
    "tools",
    "chat_template_kwargs",
}
IGNORE = "ignore"
_PART_OF_A_PROMPT = {"input", "context", "system", "system_prompt", "instruction", "history"}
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
    ) -> None:
        """A row needs all the fields of one of `shapes`. `renames` maps columns to fields."""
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

    def field_of(self, column: str) -> str | None:
        is_carried = self._keeps_others and column and column not in self.fields
        return self._field_of.get(column.strip().lower(), column if is_carried else None)

    def matters(self, column: str) -> bool:
        return bool(self.field_of(column)) or self._suspect(column)

    def suffice(self, names: Iterable[str]) -> bool:
        found = set(map(self.field_of, names))
        return any(found.issuperset(shape) for shape in self.shapes)

    def pick(self, where: str, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row's known fields, without those that are null, or NaN as pandas writes it."""
        present = [
            name
            for name, value in row.items()
            if value is not None and not (isinstance(value, float) and math.isnan(value))
        ]
        pairs = [(field, row[name]) for name in present if (field := self.field_of(name))]
        fields = dict(pairs)
        if len(fields) < len(pairs):
            self.refuse_doubles(where, present)
        if not any(fields.keys() >= set(shape) for shape in self.shapes):
            raise self.missing(where, present)
        for name in filter(self._suspect, present):
            self._refuse_if_it_matters(where, name, row[name], fields)
        return fields

    def _is_suspect(self, column: str) -> bool:
        """Whether an unread column of this name may change what a row means."""
        name = column.strip().lower()
        if name in self._field_of or name in self._ignored:
            return False
        if name in _PART_OF_A_PROMPT or name == "weight":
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
            "--fdl.columns='{question: prompt, answer: completion}'."
        )
