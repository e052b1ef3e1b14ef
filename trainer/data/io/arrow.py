"""Rows from Parquet and Arrow."""

import itertools
from collections.abc import Iterable, Iterator
from typing import IO, Any

from etils import epath

from ...core.errors import UserError
from .columns import Columns, Row
from .text_files import Reading, suffix_of

_ROWS_AT_ONCE = 256


def arrow_file_rows(path: epath.Path, columns: Columns, reading: Reading) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    kind = "Parquet" if suffix_of(path) == ".parquet" else "Arrow"
    try:
        with path.open("rb") as file:
            if kind == "Parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                names, count = table.schema_arrow.names, table.metadata.num_rows
                wanted = [name for name in names if columns.matters(name)]
                batches = table.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False)
            else:
                names, count, batches = _arrow_batches(file, path.stat().length)
            yield from arrow_rows(str(path), names, batches, count, columns, reading)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as {kind}: {error}") from None


def _arrow_batches(file: IO[bytes], size: int) -> tuple[list[str], float, Iterator[Any]]:
    """The columns, about how many rows there are, and the batches. Arrow's file format is its
    stream format, between a mark and an index."""
    import pyarrow

    file.seek(8 if file.read(6) == b"ARROW1" else 0)
    stream = pyarrow.ipc.open_stream(file)
    first = list(itertools.islice(stream, 1))
    return (
        stream.schema.names,
        sum(map(len, first)) * size / file.tell(),
        itertools.chain(first, stream),
    )


def arrow_rows(
    name: str,
    names: list[str],
    batches: Iterable[Any],
    count: float,
    columns: Columns,
    reading: Reading,
) -> Iterator[Row]:
    if not columns.suffice(names):
        raise columns.missing(name, names)
    wanted = [column for column in names if columns.matters(column)]

    def rows() -> Iterator[dict[str, Any]]:
        for batch in batches:
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                for row in batch.slice(start, _ROWS_AT_ONCE).select(wanted).to_pylist():
                    yield {column: _without_nulls(value) for column, value in row.items()}

    for number, row in enumerate(columns.numbered(name, rows()), 1):
        reading.share = number / max(count, number)
        yield row


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
