"""Reads users' files as rows: text, JSON Lines, CSV and Parquet, gzipped or not."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from etils import epath

from ...core.errors import UserError
from .columns import Columns
from .fields import Cell, Number

Row = tuple[str, dict[str, Any]]
"""Where the row stands, for messages, and its fields."""

TOKEN_SUFFIXES = (".bin", ".npy")
MAX_ROW_CHARACTERS = 2**28
CHUNK_CHARACTERS = 2**15
_MOST_TITLE_ROWS = 10
_FIRST_BYTES = 4096
_NO_DELIMITER = "\0"
_JSON = json.JSONDecoder(parse_float=Number.read)


def suffix_of(path: epath.Path) -> str:
    return epath.Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: epath.Path, columns: Columns) -> Iterator[Row]:
    """A text file is one row, whose `text` comes as an iterator of chunks, or one row a line if
    prompts are wanted."""
    suffix = suffix_of(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_lines(path, columns)
    if suffix in (".csv", ".tsv"):
        return _table(path, columns)
    if suffix == ".parquet":
        return _parquet(path, columns)
    if suffix in TOKEN_SUFFIXES:
        raise UserError(f"{path}: a file of token ids cannot be compressed, or hold prompts.")
    if suffix not in (".txt", ".md", ""):
        raise UserError(
            f"{path}: cannot tell the format from '{suffix}'. Data files end in .txt, .jsonl, "
            ".csv, .tsv or .parquet, or hold token ids in .bin or .npy."
        )
    if suffix != ".md" and (kind := _kind_of_rows(path, columns)):
        raise UserError(
            f"{path} holds rows, but its name says plain text. Rename it to end in {kind}"
            f"{'.gz' * (path.suffix.lower() == '.gz')}, or in .md if it is meant as text."
        )
    if "text" in columns.fields:
        return iter([(str(path), {"text": _chunks(path)})])
    return ((where, {"prompt": line.removesuffix("\n")}) for where, line in _lines(path))


def _kind_of_rows(path: epath.Path, columns: Columns) -> str | None:
    """The suffix that the file should have, if its first line is plainly a row or a header."""
    with _open_text(path) as file:
        line = next(filter(str.strip, iter(lambda: file.readline(CHUNK_CHARACTERS), "")), "")
    if re.match(r'\s*\{\s*"[^"]+"\s*:', line):
        names = re.findall(r'"([^"]+)"\s*:', line)
        return ".jsonl" if not suffix_of(path) or columns.suffice(names) else None
    names = [name.strip('"') for name in re.split(r"[,;\t]", line.strip())]
    is_header = len(names) > 1 and columns.suffice(names) and all(map(str.isidentifier, names))
    return ".csv" if is_header else None


@contextlib.contextmanager
def _open_text(path: epath.Path, errors: str = "strict") -> Iterator[IO[str]]:
    try:
        with path.open("rb") as raw:
            binary: Any = gzip.open(raw) if path.suffix.lower() == ".gz" else raw  # noqa: SIM115
            if b"\0" in binary.read(_FIRST_BYTES):  # Zeros are valid UTF-8, but no text has them.
                raise UserError(
                    f"{path}, line 1: not UTF-8 text; it may be UTF-16. Save the file as UTF-8."
                )
            binary.seek(0)
            yield io.TextIOWrapper(binary, encoding="utf-8-sig", errors=errors)
    except UnicodeDecodeError:
        with _open_text(path, "surrogateescape") as file:
            lines = enumerate(file, 1)
            number = next(n for n, line in lines if line.encode(errors="ignore").decode() != line)
        raise UserError(f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _chunks(path: epath.Path) -> Iterator[str]:
    with _open_text(path) as file:
        yield from iter(lambda: file.read(CHUNK_CHARACTERS), "")


def _lines(path: epath.Path) -> Iterator[tuple[str, str]]:
    name = str(path)
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1):
            if len(line) == MAX_ROW_CHARACTERS:
                raise UserError(f"{name}, line {number}: over {MAX_ROW_CHARACTERS:,} characters.")
            if not line.isspace():
                yield f"{name}, line {number}", line


def _json_lines(path: epath.Path, columns: Columns) -> Iterator[Row]:
    for where, line in _lines(path):
        try:
            # Files joined with `cat` have a BOM at each seam.
            row = _JSON.decode(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply or too large")
            raise UserError(
                f"{where}: not JSON ({reason}). Each line must hold one object."
            ) from None
        if not isinstance(row, dict):
            raise UserError(
                f"{where}: each line must hold one JSON object, not a {type(row).__name__}."
            )
        yield where, columns.pick(where, row)


def _table(path: epath.Path, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _open_text(path) as file:
        top = list(itertools.islice(file, _MOST_TITLE_ROWS))
        skipped, delimiter, header = _find_header(path, top, columns)
        is_tabbed, lines = delimiter == "\t", list[str]()

        def remembered() -> Iterator[str]:
            for line in itertools.chain(top[skipped:], file):
                lines.append(line)
                yield line

        # A single column has no delimiter, so its text keeps every comma.
        delimiter = delimiter if len(header) > 1 else _NO_DELIMITER
        reader = csv.reader(remembered(), delimiter=delimiter, strict=True)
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


def _parquet(path: epath.Path, columns: Columns) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    def rows() -> Iterable[dict[str, Any]]:
        try:
            with path.open("rb") as file:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                names = table.schema_arrow.names
                if not columns.suffice(names):
                    raise columns.missing(str(path), names)
                wanted = [name for name in names if columns.matters(name)]
                for batch in table.iter_batches(256, columns=wanted, use_threads=False):
                    yield from map(_without_nulls, batch.to_pylist())
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read {path} as Parquet: {error}") from None

    return numbered(str(path), rows(), columns)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def numbered(name: str, rows: Iterable[dict[str, Any]], columns: Columns) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number}"
        yield where, columns.pick(where, row)
