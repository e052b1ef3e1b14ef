"""Cuts a corpus into rows. Any row can be read at once, so a resume replays nothing."""

import abc
import bisect
import json
import pathlib
from collections.abc import Iterator

import numpy as np

from ...core.arithmetic import cdiv, round_up
from ...core.protocols import Batch
from ..io.cache import built_once, mapped
from .corpus import Corpus
from .examples import Kind

_PACKED_TOGETHER = 2048


class Rows(abc.ABC):
    """A corpus as numbered rows of equal length."""

    corpus: Corpus
    count: int

    @abc.abstractmethod
    def locate(
        self, rows: np.ndarray, draws: np.ndarray, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The corpus position of each input, -1 for padding, and whether it starts a segment.
        `draws` holds a random number for each row that is the same throughout an epoch."""

    def read(self, rows: np.ndarray, draws: np.ndarray, length: int) -> Batch:
        index, starts = self.locate(rows, draws, length)
        corpus, real, columns = self.corpus, index >= 0, np.arange(length, dtype=np.int32)
        following = np.minimum(index + 1, len(corpus.tokens) - 1)
        scored = real & (following > index)
        scored = scored if corpus.scored is None else corpus.scored[following] & scored
        starts[:, 0] = True
        return {
            "inputs": (corpus.tokens[index] * real).astype(np.int32),
            "targets": (corpus.tokens[following] * real).astype(np.int32),
            "weights": scored.astype(np.float32),
            "segment_ids": np.cumsum(starts, axis=1, dtype=np.int32) * real,
            "positions": (columns - np.maximum.accumulate(columns * starts, axis=1)) * real,
        }


class StreamRows(Rows):
    """Documents end to end, cut into full rows. The cuts move from epoch to epoch, and every
    token is predicted exactly once in each."""

    def __init__(self, corpus: Corpus, length: int) -> None:
        self.corpus, self._predictions = corpus, len(corpus.tokens) - 1
        self.count, spare = cdiv(self._predictions, length), -self._predictions % length
        # The first row falls short by a shift, within the range that leaves no row empty.
        self._shifts = range(spare + 1 if self.count > 1 else 1)
        if spare < length // 2 and self.count > 1:
            self.count, self._shifts = self.count + 1, range(spare + 1, length)

    def locate(
        self, rows: np.ndarray, draws: np.ndarray, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        first = rows * length - (self._shifts.start + draws % len(self._shifts))
        index = np.maximum(first, 0)[:, None] + np.arange(length)
        index[index >= np.minimum(first + length, self._predictions)[:, None]] = -1
        scored = self.corpus.scored
        return index, np.zeros(index.shape, bool) if scored is None else ~scored[index]


class PackedRows(Rows):
    """Whole examples, several to a row where they fit.

    A document that is too long becomes consecutive windows. So does any example in evaluation;
    in training, a prompt with its answer is truncated instead. For inference, an example that fits
    has its last token as an input too.
    """

    def __init__(
        self, corpus: Corpus, length: int, purpose: str, packing: bool, every_token: bool = False
    ) -> None:
        self.corpus, self._length = corpus, length
        self._training, self._whole = purpose == "train", every_token or purpose == "infer"
        self.facts = {"too_long": 0, "dropped": 0, "row_length": length}
        name = f"rows-{length}-{purpose}-{packing:d}-{type(self).__name__}"
        folder = built_once(corpus.folder / name, lambda draft: self._plan(draft, packing))
        self.facts = json.loads((folder / "rows.json").read_text())
        self._spans = mapped(folder / "spans.bin", np.int64).reshape(-1, 2)
        self._bounds = mapped(folder / "bounds.bin", np.int64)
        self.count = len(self._bounds) - 1

    def locate(
        self, rows: np.ndarray, draws: np.ndarray, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        index = np.full((len(rows), length), -1)
        starts = np.zeros(index.shape, bool)
        for place, row in enumerate(rows):
            first, size = self._spans[self._bounds[row] : self._bounds[row + 1]].T
            columns = np.cumsum(size) - size
            index[place, : size.sum()] = np.repeat(first - columns, size) + np.arange(size.sum())
            starts[place, columns] = True
        return index, starts

    def examples_of_rows(self) -> np.ndarray:
        """Without packing, the example that each row is part of."""
        return np.searchsorted(self.corpus.examples["end"], self._spans[:, 0], side="right")

    def _plan(self, folder: pathlib.Path, packing: bool) -> None:
        ends = self.corpus.examples["end"]
        row_length = self._length
        if not self._training:
            # Short examples pack as well into short rows, whose attention costs less.
            longest = int(np.diff(ends, prepend=0).max()) - 1 + self._whole
            row_length = min(row_length, max(round_up(longest, 64), 256 if packing else 0))
        with (
            (folder / "spans.bin").open("wb") as spans,
            (folder / "bounds.bin").open("wb") as bounds,
        ):
            written = 0
            bounds.write(np.int64(0).tobytes())
            for at in range(0, len(ends), _PACKED_TOGETHER):
                windows = list(self._windows(range(at, min(at + _PACKED_TOGETHER, len(ends)))))
                for row in pack_windows(windows, row_length) if packing else ([w] for w in windows):
                    written += len(row)
                    spans.write(np.array(row, np.int64).tobytes())
                    bounds.write(np.int64(written).tobytes())
        (folder / "rows.json").write_text(json.dumps(self.facts | {"row_length": row_length}))

    def _windows(self, examples: range) -> Iterator[tuple[int, int]]:
        """The first input and the number of predictions of each window."""
        corpus, length = self.corpus, self._length
        start = int(corpus.examples["end"][examples.start - 1]) if examples.start else 0
        for end, kind in corpus.examples[examples.start : examples.stop][["end", "kind"]].tolist():
            last = end - 1
            if last - start <= length:
                yield start, min(last - start + self._whole, length)
            elif kind == Kind.DOCUMENT:
                yield from ((at, min(length, last - at)) for at in range(start, last, length))
            else:
                assert corpus.scored is not None
                # Windows counted from the end give the answer as much of its prompt as fits.
                stops = [start + length] if self._training else range(last, start, -length)
                spans = [(max(stop - length, start), stop) for stop in stops]
                kept = [
                    (a, b - a)
                    for a, b in (spans[::-1] if self._whole else spans)
                    if self._whole or corpus.scored[a + 1 : b + 1].any()
                ]
                self.facts["too_long" if kept else "dropped"] += 1
                yield from kept
            start = end


def pack_windows(windows: list[tuple[int, int]], length: int) -> list[list[tuple[int, int]]]:
    """Longest first, each into the row with the least room that still takes it."""
    rows: list[list[tuple[int, int]]] = []
    room: list[tuple[int, int]] = []
    for window in sorted(windows, key=lambda window: -window[1]):
        at = bisect.bisect_left(room, (window[1], 0))
        if at < len(room):
            left, row = room.pop(at)
        else:
            left, row = length, len(rows)
            rows.append([])
        rows[row].append(window)
        if left > window[1]:
            bisect.insort(room, (left - window[1], row))
    return rows
