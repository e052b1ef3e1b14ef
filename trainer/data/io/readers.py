"""Reads a user's file as rows, by the format that its name says."""

import re
from collections.abc import Iterator

from etils import epath

from ...core.errors import UserError
from .arrow import arrow_file_rows
from .columns import Columns, Row
from .json_files import json_array, json_lines
from .tables import table_rows
from .text_files import (
    CHUNK_CHARACTERS,
    DECOMPRESSORS,
    FIRST_BYTES,
    Reading,
    chunks_of,
    lines_of,
    open_text,
    suffix_of,
)

TOKEN_SUFFIXES = (".bin", ".npy")


_JSON_SUFFIXES, _TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
SUFFIXES = (".txt", ".md", *_JSON_SUFFIXES, *_TABLE_SUFFIXES, *_ARROW_SUFFIXES, *TOKEN_SUFFIXES)


def read_rows(path: epath.Path, columns: Columns, reading: Reading | None = None) -> Iterator[Row]:
    """A text file is one row, whose `text` comes as an iterator of chunks, or one row a line if
    prompts are wanted."""
    suffix, reading = suffix_of(path), reading or Reading()
    if suffix in _JSON_SUFFIXES:
        with open_text(path) as file:
            is_array = file.read(FIRST_BYTES).lstrip().startswith("[")
        return (json_array if is_array else json_lines)(path, columns, reading)
    if suffix in _TABLE_SUFFIXES:
        return table_rows(path, columns, reading)
    if suffix in _ARROW_SUFFIXES:
        return arrow_file_rows(path, columns, reading)
    if suffix in TOKEN_SUFFIXES:
        raise UserError(f"{path}: a file of token ids cannot be compressed, or hold prompts.")
    if suffix not in (".txt", ".md", ""):
        raise UserError(
            f"{path}: cannot tell the format from '{suffix}'. Data files end in .txt, .jsonl, "
            ".json, .csv, .tsv, .parquet or .arrow, or hold token ids in .bin or .npy."
        )
    if suffix != ".md" and (kind := _kind_of_rows(path, columns)):
        raise UserError(
            f"{path} holds rows, but its name says plain text. Rename it to end in {kind}"
            f"{path.suffix * (path.suffix.lower() in DECOMPRESSORS)}, or in .md if it is meant as "
            "text."
        )
    if "text" in columns.fields:
        return iter([(str(path), {"text": chunks_of(path, reading)})])
    return ((where, {"prompt": line.removesuffix("\n")}) for where, line in lines_of(path, reading))


def _kind_of_rows(path: epath.Path, columns: Columns) -> str | None:
    """The suffix that the file should have, if its first line is plainly a row or a header."""
    with open_text(path) as file:
        line = next(filter(str.strip, iter(lambda: file.readline(CHUNK_CHARACTERS), "")), "")
    if re.match(r'\s*\{\s*"[^"]+"\s*:', line):
        names = re.findall(r'"([^"]+)"\s*:', line)
        return ".jsonl" if not suffix_of(path) or columns.suffice(names) else None
    names = [name.strip('"') for name in re.split(r"[,;\t]", line.strip())]
    is_header = len(names) > 1 and columns.suffice(names) and all(map(str.isidentifier, names))
    return ".csv" if is_header else None
