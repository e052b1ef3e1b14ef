"""A source's rows as groups of token sequences, in the token cache. Any can be read at once."""

import contextlib
import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import xxhash

from ...core import console, files
from ...core.errors import UserError
from ...core.protocols import Record
from ..io.cache import mapped
from ..io.columns import Row
from .groups import Tokens, size_of

_ENTRY = np.dtype([(name, np.int64) for name in ("sequences", "record", "size", "shared_size")])
"""Where a group's sequences and its record end, and its inputs without and with sharing."""


class Unusable(Exception):
    """A row is left out. Its argument says why, in words that follow "rows"."""


@dataclasses.dataclass
class Entry:
    """What a row becomes."""

    sequences: Sequence[Tokens]
    record: Record = dataclasses.field(default_factory=dict)
    notes: Iterable[str] = ()
    """What the user should hear of it, in words that follow "rows"."""


class GroupTable:
    """Reads what `write` has written."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.facts = json.loads((folder / "facts.json").read_text())
        self.entries = mapped(folder / "entries.bin", _ENTRY)
        self.ids = mapped(folder / "ids.bin", np.int32)
        self._scored = mapped(folder / "scored.bin", bool)
        self._ends = mapped(folder / "ends.bin", np.int64)
        self._records = mapped(folder / "records.jsonl", np.uint8)

    def __len__(self) -> int:
        return len(self.entries)

    def sequences(self, index: int) -> list[Tokens]:
        own = self._span(self.entries["sequences"], index)
        spans = (self._span(self._ends, number) for number in range(own.start, own.stop))
        return [Tokens(self.ids[span], self._scored[span]) for span in spans]

    def lengths(self) -> np.ndarray:
        """The inputs of each sequence, group after group."""
        return np.diff(self._ends, prepend=0) - 1

    def record(self, index: int) -> Record:
        """It has the row's `id` and `where` it stands."""
        return json.loads(self._records[self._span(self.entries["record"], index)].tobytes())

    def report(self, knob: str) -> list[str]:
        return [
            f"{knob}: {count:,} of {self.facts['rows']:,} rows {what}; the first is {first}."
            for what, (count, first) in self.facts["notes"].items()
        ]

    @staticmethod
    def _span(ends: np.ndarray, index: int) -> slice:
        return slice(int(ends[index - 1]) if index else 0, int(ends[index]))

    @staticmethod
    def write(
        folder: pathlib.Path, knob: str, rows: Iterable[Row], convert: Callable[[Record], Entry]
    ) -> None:
        notes: dict[str, tuple[int, str]] = {}
        names = ("ids.bin", "scored.bin", "ends.bin", "entries.bin", "records.jsonl")
        with contextlib.ExitStack() as stack:
            ids, scored, ends, entries, records = (
                stack.enter_context((folder / name).open("wb")) for name in names
            )
            progress = stack.enter_context(console.Progress(f"tokenizing {knob}", None, "row"))
            count = tokens = sequences = 0
            for count, (where, row) in enumerate(rows, 1):
                entry = _converted(convert, where, row)
                for note in entry.notes:
                    seen, first = notes.get(note, (0, where + _named(row)))
                    notes[note] = seen + 1, first
                progress.advance()
                if not entry.sequences:
                    continue
                for each in entry.sequences:
                    tokens, sequences = tokens + len(each.ids), sequences + 1
                    ids.write(each.ids.astype(np.int32).tobytes())
                    scored.write(each.scored.tobytes())
                    ends.write(np.int64(tokens).tobytes())
                identity = {"id": row.get("id", count - 1), "where": where}
                records.write(files.json_line(identity | entry.record))
                sizes = (size_of(entry.sequences, shares) for shares in (False, True))
                entries.write(np.array((sequences, records.tell(), *sizes), _ENTRY).tobytes())
        digests = []
        for name in names[:3]:
            with (folder / name).open("rb") as file:
                digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
        facts = {"rows": count, "notes": notes, "tokens_digest": files.digest(digests)}
        (folder / "facts.json").write_text(json.dumps(facts))


def _converted(convert: Callable[[Record], Entry], where: str, row: Record) -> Entry:
    try:
        return convert(row)
    except Unusable as reason:
        return Entry((), notes=[f"{reason}, and are left out"])
    except UnicodeEncodeError:
        raise UserError(f"{where}: the text is not valid Unicode.") from None
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def _named(row: Record) -> str:
    return f" (id {row['id']!s:.80})" if "id" in row else ""
