"""One file or dataset split, and a sample from the start of several."""

import functools
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

from . import readers
from .cache import content_digest
from .columns import Columns, Row
from .text_files import Reading


class Part(NamedTuple):
    """One file or dataset split."""

    name: str
    rows: Callable[[Columns], Iterator[Row]]
    fingerprint: Callable[[ConfigDict], str]
    """Depends on the content, not on the name."""
    holds_tokens: bool = False
    size: Callable[[], int] = lambda: 0
    """In bytes, if that is known."""
    reading: Reading | None = None
    span: tuple[float, float] = (0.0, 1.0)
    """For a file of tokens, the fractions of it at which the part starts and ends."""

    @classmethod
    def of_file(cls, path: epath.Path) -> Part:
        reading = Reading()
        return cls(
            str(path),
            functools.partial(readers.read_rows, path, reading=reading),
            functools.partial(content_digest, path),
            path.suffix.lower() in readers.TOKEN_SUFFIXES,
            lambda: path.stat().length,
            reading,
        )


class Sample:
    """Cuts large files down to their first rows, from which `preview` estimates their sizes."""

    def __init__(self, characters: int) -> None:
        self._characters = characters
        self._sizes: dict[str, int] = {}
        self._shares: dict[str, float] = {}

    @property
    def scale(self) -> float:
        """How many times larger the files are than what was read of them."""
        read = sum(self._sizes[name] * share for name, share in self._shares.items())
        return sum(self._sizes.values()) / read if read else 1.0

    def of(self, parts: list[Part]) -> list[Part]:
        files = [part for part in parts if part.reading and not part.holds_tokens]
        self._sizes |= {part.name: part.size() for part in files}
        left = self._characters

        def chunks(text: Iterator[str]) -> Iterator[str]:
            nonlocal left
            for chunk in text:
                yield chunk
                left -= len(chunk)
                if left <= 0:
                    return

        def rows(part: Part, columns: Columns) -> Iterator[Row]:
            nonlocal left
            left = self._characters if part is files[0] else left
            if left <= 0 or not part.reading:
                return
            for where, row in part.rows(columns):
                text: Any = row.get("text")
                yield where, {"text": chunks(text)} if isinstance(text, Iterator) else row
                left -= len(str(row))
                if left <= 0:
                    break
            self._shares[part.name] = part.reading.share if left <= 0 else 1.0

        def cut(part: Part) -> Part:
            return part._replace(
                rows=functools.partial(rows, part), fingerprint=lambda _: uuid.uuid4().hex
            )

        return [cut(part) if part.reading and not part.holds_tokens else part for part in parts]
