"""The values of a row's fields, whichever format they came in."""

import json
import math
from collections.abc import Mapping
from typing import Any, Self

from ...core.errors import UserError


class Cell(str):
    """Text from a CSV file, which may stand for a number or a list."""


class Number(float):
    """A number from a JSON file. As text it is what the file says: 1.50, not 1.5."""

    text: str

    @classmethod
    def read(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


def text_field(row: Mapping[str, Any], name: str) -> str:
    value = row[name]
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.text
    if type(value) is int or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    raise UserError(f"{name} must be text, not {value!r:.80}.")


def number_field(row: Mapping[str, Any], name: str) -> float:
    """0 if absent or empty."""
    value = row.get(name, 0)
    try:
        number = float(value.strip() or 0) if isinstance(value, str) else float(value)
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise UserError(f"{name} must be a finite number, not {value!r:.80}.")
    return number


def json_field(row: Mapping[str, Any], name: str) -> Any:
    """A list or an object, which a table holds as JSON text. None if absent or empty."""
    value = row.get(name)
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except ValueError, RecursionError:
        raise UserError(f"{name} must be JSON, not {value!r:.80}.") from None
