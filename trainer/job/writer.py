"""A JSON Lines output that grows in a hidden draft, which an interrupted run continues."""

import glob
import json
import os
import pathlib
from collections.abc import Callable, Iterator

import xxhash
from etils import epath
from ml_collections import ConfigDict

from ..config.runtime import cache_folder
from ..core import files
from ..core.errors import RunError
from ..core.protocols import Record

_CHECKSUM_BYTES = 8


class ResumableWriter:
    """Appends rows to a draft, and publishes the file once it is whole."""

    def __init__(self, target: epath.Path, stamp: str, runtime: ConfigDict, afresh: bool) -> None:
        """Keeps the intact rows of a draft with this `stamp`, unless it starts `afresh`, and
        removes any other draft. The caller must hold the output's lock."""
        if files.is_remote(target):  # A bucket cannot append.
            folder = cache_folder(runtime, "drafts") / files.digest(str(target))
        else:
            folder = pathlib.Path(target.parent)
        folder.mkdir(parents=True, exist_ok=True)
        self._target = target
        self.path = folder / f".{target.name}.{stamp[:12]}.draft"
        self._checksums = self.path.with_suffix(".draft_checksums")
        for other in folder.glob(f".{glob.escape(target.name)}.*.draft*"):
            if afresh or other not in (self.path, self._checksums):
                other.unlink()
        self.path.touch()
        self._checksums.touch()
        self.rows, size = self._intact_part()
        os.truncate(self.path, size)
        os.truncate(self._checksums, self.rows * _CHECKSUM_BYTES)

    def append(self, *records: Record) -> None:
        lines = [files.json_line(record) for record in records]
        with self._checksums.open("ab") as file:  # First, so that every whole row has one.
            file.writelines(map(xxhash.xxh3_64_digest, lines))
        with self.path.open("ab") as file:
            file.writelines(lines)
        self.rows += len(records)

    def publish(self, write: Callable[[pathlib.Path, epath.Path], None] = files.publish) -> None:
        """`write` makes the target from the draft."""
        if self._intact_part()[0] != self.rows:
            raise RunError(f"{self.path} is damaged. Run the same command to go on.")
        write(self.path, self._target)
        self.path.unlink(missing_ok=True)
        self._checksums.unlink()

    def _intact_part(self) -> tuple[int, int]:
        """The rows and the bytes before the first row that is torn or altered."""
        rows = size = 0
        with self.path.open("rb") as file, self._checksums.open("rb") as checksums:
            for line in file:
                if xxhash.xxh3_64_digest(line) != checksums.read(_CHECKSUM_BYTES):
                    break
                rows, size = rows + 1, size + len(line)
        return rows, size


def read_records(path: epath.Path | pathlib.Path) -> Iterator[Record]:
    with path.open("rb") as file:
        yield from map(json.loads, file)
