"""Matches a file's column names to the fields that meshloop reads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..core.errors import UserError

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
}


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
        known = self.fields | _ALL_FIELDS
        renamed = {}
        for column, field in renames.items():
            if field not in known and column in known:
                column, field = field, column
            if field not in known:
                raise UserError(
                    f"columns maps '{column}' to '{field}', which is not one of {sorted(known)}."
                )
            renamed[column.strip().lower()] = field
        own_names = {field: field for field in self.fields if field not in renamed.values()}
        self._field_of = {c: f for c, f in (own_names | renamed).items() if f in self.fields}

    def field_of(self, column: str) -> str | None:
        is_carried = self._keeps_others and column and column not in self.fields
        return self._field_of.get(column.strip().lower(), column if is_carried else None)

    def suffice(self, names: Iterable[str]) -> bool:
        found = set(map(self.field_of, names))
        return any(found.issuperset(shape) for shape in self.shapes)

    def pick(self, where: str, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row's known fields, without those that are null."""
        present = [name for name, value in row.items() if value is not None]
        pairs = [(field, row[name]) for name in present if (field := self.field_of(name))]
        fields = dict(pairs)
        if len(fields) < len(pairs):
            self.refuse_doubles(where, present)
        if not any(fields.keys() >= set(shape) for shape in self.shapes):
            raise self.missing(where, present)
        return fields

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
