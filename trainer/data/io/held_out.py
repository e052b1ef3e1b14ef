"""Splits a source in two by its content, so that no seed, device or order of rows moves it."""

import array
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from ...core import console, files
from ...core.errors import UserError
from .columns import Columns, Row
from .parts import Part

_CONTENT = ("text", "prompt", "completion", "choices", "messages", "image")
_OF_A_TURN = ("content", "value", "text")


def splitter(whole: Sequence[Part], fraction: float, held_out: bool) -> Callable[[Part], Part]:
    """A function from any part of `whole` to its held-out side, or to its training side. The rows
    with the lowest hashes are held out. A file that is one document has its end held out."""

    @functools.cache
    def survey(columns: Columns) -> tuple[int, dict[str, int]]:
        """The highest hash that is held out, and the length of each document."""
        hashes, lengths = array.array("Q"), {}
        with console.Progress("choosing the held-out rows", None, "row") as progress:
            for part in (part for part in whole if not part.holds_tokens):
                for where, row in part.rows(columns):
                    if where == part.name:
                        lengths[where] = sum(map(len, _chunks(row)))
                    else:
                        hashes.append(_hash(row))
                    progress.advance()
        if not hashes:
            return 0, lengths
        ordered = np.sort(hashes)
        highest = ordered[max(round(fraction * len(ordered)), 1) - 1]
        if highest == ordered[-1]:
            raise UserError(
                f"eval_fraction={fraction} leaves none of {len(hashes)} rows to train on."
            )
        return int(highest), lengths

    def rows(part: Part, columns: Columns) -> Iterator[Row]:
        highest, lengths = survey(columns)
        for number, (where, row) in enumerate(part.rows(columns)):
            if where == part.name:
                cut = round(lengths[where] * (1 - fraction))
                yield where, {"text": _side(_chunks(row), cut, held_out)}
            elif (_hash(row) <= highest) == held_out:
                yield where, {"id": number} | row if held_out else row

    digests: list[str] = []

    def side_of(part: Part) -> Part:
        def fingerprint(runtime: Any) -> str:
            """Which rows are held out depends on all the parts."""
            digests[:] = digests or [files.digest([each.fingerprint(runtime) for each in whole])]
            return files.digest(part.fingerprint(runtime), fraction, held_out, digests)

        span = (1 - fraction, 1.0) if held_out else (0.0, 1 - fraction)
        return part._replace(rows=functools.partial(rows, part), fingerprint=fingerprint, span=span)

    return side_of


def _chunks(row: dict[str, Any]) -> Iterator[str]:
    return iter([row["text"]]) if isinstance(row["text"], str) else row["text"]


def _side(chunks: Iterator[str], cut: int, held_out: bool) -> Iterator[str]:
    for chunk in chunks:
        yield chunk[max(cut, 0) :] if held_out else chunk[: max(cut, 0)]
        cut -= len(chunk)


def _hash(row: dict[str, Any]) -> int:
    """Hashes only the words, so that a row falls on the same side in any format. Pairs with the
    same `prompt` fall on the same side."""
    names = [name for name in _CONTENT if name in row] or ["chosen", "rejected"]
    return xxhash.xxh3_64_intdigest(b"".join(_leaves([row.get(name, "") for name in names])))


def _leaves(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        value = [value[key] for key in (*_OF_A_TURN, "bytes") if key in value]
    if isinstance(value, list):
        yield from itertools.chain.from_iterable(map(_leaves, value))
    elif isinstance(value, bytes | np.ndarray):
        yield value if isinstance(value, bytes) else value.tobytes()
    else:
        yield "".join(str(value).split()).encode(errors="replace")
