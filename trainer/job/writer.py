"""A JSON Lines output that grows in a hidden draft, which an interrupted run continues."""

import glob
import itertools
import json
import pathlib
from collections.abc import Iterator

from etils import epath
from ml_collections import ConfigDict

from ..config.runtime import cache_folder
from ..core import files
from ..core.protocols import Record


class ResumableWriter:
    """Appends rows to a draft, and publishes the file once it is whole."""

    def __init__(self, target: epath.Path, stamp: str, runtime: ConfigDict, afresh: bool) -> None:
        """Keeps the whole rows of a draft with this `stamp`, unless it starts `afresh`, and
        removes any other draft. The caller must hold the output's lock."""
        if files.is_remote(target):  # A bucket cannot append.
            folder = cache_folder(runtime, "drafts") / files.digest(str(target))
        else:
            folder = pathlib.Path(target.parent)
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f".{target.name}.{stamp[:12]}.draft"
        for other in folder.glob(f".{glob.escape(target.name)}.*.draft"):
            if afresh or other != self.path:
                other.unlink()
        self.path.touch()
        self.rows = size = 0
        with self.path.open("r+b") as file:
            whole = itertools.takewhile(lambda row: row.endswith(b"}\n") and b"\0" not in row, file)
            for line in whole:
                self.rows, size = self.rows + 1, size + len(line)
            file.truncate(size)

    def append(self, *records: Record) -> None:
        with self.path.open("ab") as file:
            file.writelines(map(files.json_line, records))
        self.rows += len(records)


def read_records(path: epath.Path | pathlib.Path) -> Iterator[Record]:
    with path.open("rb") as file:
        yield from map(json.loads, file)
