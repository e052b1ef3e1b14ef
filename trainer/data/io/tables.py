"""Rows from CSV and TSV files."""

import csv
import itertools
from collections.abc import Iterator

from etils import epath

from ...core.errors import UserError
from .columns import Columns, Row
from .fields import Cell
from .text_files import MAX_ROW_CHARACTERS, Reading, open_text, suffix_of

_MAX_TITLE_ROWS = 10
_NO_DELIMITER = "\0"


def table_rows(path: epath.Path, columns: Columns, reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path, reading) as file:
        top = list(itertools.islice(file, _MAX_TITLE_ROWS))
        skipped, delimiter, header = _find_header(path, top, columns)
        is_tabbed, lines = delimiter == "\t", list[str]()

        def remembered() -> Iterator[str]:
            for line in itertools.chain(top[skipped:], file):
                lines.append(line)
                yield line

        # A single column has no delimiter, so its text keeps every comma.
        delimiter = delimiter if len(header) > 1 else _NO_DELIMITER
        # A space belongs to the delimiter only if the header has one after each.
        is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        header = [name.lstrip(" ") for name in header] if is_spaced else header
        reader = csv.reader(
            remembered(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced
        )
        while True:
            where = f"{path}, line {skipped + reader.line_num + 1}"
            lines.clear()
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise UserError(f"{where}: broken quoting ({error}).") from None
            if cells is None:
                return
            # Files joined with `cat` repeat their header, but a single word may be a value.
            if not "".join(cells).strip() or (cells == header and len(header) > 1):
                continue
            if is_tabbed and len(lines) > 1 and {x.count("\t") for x in lines} == {len(header) - 1}:
                raise UserError(
                    f"{where}: a quote opens here and closes {len(lines) - 1} lines on, but each "
                    "of those lines is also a whole row. Save the file as .csv or .jsonl."
                )
            if any(cells[len(header) :]):
                raise UserError(
                    f"{where}: {len(cells)} cells under {len(header)} column names. "
                    f"Put quotes around text that contains {delimiter!r}."
                )
            yield where, columns.pick(where, dict(zip(header, map(Cell, cells), strict=False)))


def _find_header(path: epath.Path, top: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The header is the first line that names the needed columns; it also shows the delimiter."""
    delimiters = "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|"
    splits = [
        max(
            ((d, next(csv.reader([line], delimiter=d))) for d in delimiters),
            key=lambda s: len(s[1]),
        )
        for line in top
    ]
    for index, (delimiter, names) in enumerate(splits):
        if columns.suffice(names):
            columns.refuse_doubles(f"{path}, line {index + 1}", names)
            return index + 1, delimiter, names
    if not "".join(top).strip():
        return len(top), ",", []
    likeliest = max(splits[:3], key=lambda split: len(split[1]))
    raise columns.missing(str(path), likeliest[1])
