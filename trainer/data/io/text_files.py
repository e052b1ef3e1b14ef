"""Opens a text file, compressed or not, and tells how far it has been read."""

import contextlib
import dataclasses
import gzip
import io
import zlib
from collections.abc import Iterator
from compression import zstd
from typing import IO, Any

from etils import epath

from ...core.errors import UserError

MAX_ROW_CHARACTERS = 2**28
CHUNK_CHARACTERS = 2**15
FIRST_BYTES = 4096
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".zst": zstd.open, ".zstd": zstd.open}


@dataclasses.dataclass
class Reading:
    """How far a file has been read."""

    share: float = 0.0


class _Counted(io.RawIOBase):
    """A file that keeps a `Reading` up to date."""

    def __init__(self, file: IO[bytes], size: int, reading: Reading) -> None:
        self._file, self._size, self._reading, self._done = file, max(size, 1), reading, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), CHUNK_CHARACTERS))
        buffer[: len(data)] = data
        self._done += len(data)
        self._reading.share = self._done / self._size
        return len(data)


def suffix_of(path: epath.Path) -> str:
    is_compressed = path.suffix.lower() in DECOMPRESSORS
    return epath.Path(path.stem if is_compressed else path.name).suffix.lower()


@contextlib.contextmanager
def open_text(
    path: epath.Path, reading: Reading | None = None, errors: str = "strict"
) -> Iterator[IO[str]]:
    try:
        with path.open("rb") as raw:
            counted = _Counted(raw, path.stat().length, reading or Reading())
            binary = DECOMPRESSORS.get(path.suffix.lower(), io.BufferedReader)(counted)
            # Zeros are valid UTF-8, but no text has them.
            if b"\0" in binary.peek(FIRST_BYTES)[:FIRST_BYTES]:
                raise UserError(
                    f"{path}, line 1: not UTF-8 text; it may be UTF-16. Save the file as UTF-8."
                )
            yield io.TextIOWrapper(binary, encoding="utf-8-sig", errors=errors)
    except UnicodeDecodeError:
        with open_text(path, errors="surrogateescape") as file:
            lines = enumerate(file, 1)
            number = next(n for n, line in lines if line.encode(errors="ignore").decode() != line)
        raise UserError(f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def chunks_of(path: epath.Path, reading: Reading) -> Iterator[str]:
    with open_text(path, reading) as file:
        yield from iter(lambda: file.read(CHUNK_CHARACTERS), "")


def lines_of(path: epath.Path, reading: Reading) -> Iterator[tuple[str, str]]:
    name = str(path)
    with open_text(path, reading) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1):
            if len(line) == MAX_ROW_CHARACTERS:
                raise UserError(f"{name}, line {number}: over {MAX_ROW_CHARACTERS:,} characters.")
            if not line.isspace():
                yield f"{name}, line {number}", line
