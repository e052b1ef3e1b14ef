"""Rows from JSON: a line for each, or one array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from ...core.errors import UserError
from .columns import Columns, Row
from .fields import Number
from .text_files import CHUNK_CHARACTERS, MAX_ROW_CHARACTERS, Reading, lines_of, open_text

_JSON = json.JSONDecoder(parse_float=Number.read)
_GAP = re.compile(r"[\s\ufeff]*")


def json_lines(path: epath.Path, columns: Columns, reading: Reading) -> Iterator[Row]:
    for where, line in lines_of(path, reading):
        try:
            # Files joined with `cat` have a BOM at each seam.
            row = _JSON.decode(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{where}: not JSON ({_reason(error)}). Each line must hold one object."
            ) from None
        if not isinstance(row, dict):
            raise UserError(
                f"{where}: each line must hold one JSON object, not a {type(row).__name__}."
            )
        yield where, columns.pick(where, row)


def _reason(error: Exception) -> str:
    return getattr(error, "msg", "nested too deeply or too large")


def json_array(path: epath.Path, columns: Columns, reading: Reading) -> Iterator[Row]:
    """Takes the objects one by one, and holds little more text than that of one."""
    with open_text(path, reading) as file:
        name, text, at, line, is_all = str(path), "", 0, 1, False

        def read_more() -> None:
            nonlocal text, at, is_all
            if len(text) - at >= MAX_ROW_CHARACTERS:
                raise UserError(f"{name}, line {line}: over {MAX_ROW_CHARACTERS:,} characters.")
            more = file.read(max(len(text) - at, CHUNK_CHARACTERS))
            text, at, is_all = text[at:] + more, 0, not more

        def advance(to: int) -> str:
            """Moves to `to`, and past any white space. Returns the next character."""
            nonlocal at, line
            while True:
                end = _GAP.match(text, to).end()  # type: ignore[union-attr]
                line, at = line + text.count("\n", at, end), end
                if at < len(text) or is_all:
                    return text[at : at + 1]
                read_more()
                to = 0

        def take() -> tuple[Any, int]:
            while True:
                try:
                    return _JSON.raw_decode(text, at)
                except (ValueError, RecursionError) as error:
                    reason, place = _reason(error), getattr(error, "pos", at)
                    if is_all or not (reason.startswith("Unterminated") or len(text) - place < 16):
                        number = line + text.count("\n", at, place)
                        raise UserError(f"{name}, line {number}: not JSON ({reason}).") from None
                read_more()

        advance(0)
        sign = "]" if advance(at + 1) == "]" else ","
        while sign == ",":
            where, (row, end) = f"{name}, line {line}", take()
            if not isinstance(row, dict):
                raise UserError(
                    f"{where}: the array must hold objects, not a {type(row).__name__}."
                )
            yield where, columns.pick(where, row)
            if (sign := advance(end)) == ",":
                advance(at + 1)
        if sign != "]" or advance(at + 1):
            raise UserError(f"{name}, line {line}: not JSON. The file must hold one whole array.")
