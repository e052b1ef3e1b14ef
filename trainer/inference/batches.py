"""From spans of tokens to arrays. Those come in a few sizes, which bounds the compiled programs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.arithmetic import cdiv
from ..data.text.rows import pack_windows
from ..kernels import target
from ..kernels.paged_attention import Placement

_FULL_SOURCE_ROW = 512


class Source(NamedTuple):
    """What an encoder-decoder's sequence reads through its encoder."""

    tokens: Sequence[int] = ()
    pages: Sequence[int] = ()


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    """The whole sequence's pages, up to the last of these tokens."""
    slot: int = 0
    targets: Sequence[int] | None = None
    """In a prefill, the tokens that follow each of `tokens`, to get their log-probabilities."""
    image: np.ndarray | None = None
    """In a prefill, the pixels that the sequence's first `image_tokens` positions stand for."""
    top_count: int = 0
    """How many of the likeliest tokens in the place of each target are wanted too."""
    allowed: np.ndarray | None = None
    """In `generate`, a bit for each token that may be sampled, the lowest first."""
    window_pages: Mapping[int, Sequence[int]] = {}
    """Take the place of `pages` for layers with these windows. Any page will do before a window."""
    total: int = 0
    """In a prefill, the length of the whole sequence, for a model with `length_thresholds`."""
    source: Source = Source()

    def pages_for(self, window: int | None) -> Sequence[int]:
        return self.window_pages.get(window or 0, self.pages)


class Batcher:
    """Pads spans to the few batch sizes that are compiled."""

    def __init__(
        self,
        context: int,
        page_size: int,
        most_generated: int,
        skips_padding: bool = False,
        windows: Sequence[int | None] = (None,),
        with_totals: bool = False,
        with_sources: bool = False,
    ) -> None:
        """`windows` has that of each pool."""
        self._windows, self._with_totals = windows, with_totals
        self._with_sources = with_sources
        on_cpu, self._page_size = target.current().is_cpu, page_size
        self.chunk = 16 if on_cpu else 128
        """Tokens in each row of a prefill."""
        self.prefill_sizes, sizes = [1, 4, 16], [8, 32]
        if on_cpu:  # There a row of padding may cost as much as a real one.
            step = 2 if skips_padding else 1
            self.prefill_sizes = [2**power for power in range(step - 1, 6, step)]
            sizes = [2**power for power in range(0, 7, step)]
        self.most_prefilled = self.chunk * self.prefill_sizes[-1]
        sizes += [2**power for power in range(7, 17)]
        self.generate_sizes = [*(size for size in sizes if size < most_generated), most_generated]
        self._pages_in_block = max(1, min(64 if on_cpu else 512, context) // page_size)
        self._blocks = cdiv(context, self._pages_in_block * page_size)
        shorter = (size for size in (128, 512, 2048, 8192)[not on_cpu :] if size < context)
        self.source_sizes = [*shorter, context] if with_sources else []
        """The lengths of a row of packed sources."""

    def prefills(
        self, spans: Sequence[Span]
    ) -> Iterator[tuple[int, Sequence[int], Sequence[Span]]]:
        """For each call in turn: its size, the span that each row comes from, and the rows."""
        chunks = [
            (number, _part_of(span, slice(at, at + self.chunk)))
            for number, span in enumerate(spans)
            for at in range(0, len(span.tokens), self.chunk)
        ]
        at = 0
        while at < len(chunks):
            sizes = self.prefill_sizes
            size = next((size for size in sizes if size >= len(chunks) - at), sizes[-1])
            numbers, rows = zip(*chunks[at : at + size], strict=True)
            yield size, numbers, rows
            at += size

    def generate_size(self, rows: int) -> int:
        return next(size for size in self.generate_sizes if size >= rows)

    def arrays(self, spans: Sequence[Span], size: int, length: int) -> tuple[np.ndarray, Placement]:
        starts, lengths = padded([(span.start, len(span.tokens)) for span in spans], size, 2).T

        def table(window: int | None) -> np.ndarray:
            return self._table([x.pages_for(window) for x in spans], size)

        widest, *others = self._windows
        tables = {window: table(window) for window in others if window}
        totals = padded([(x.total,) for x in spans], size, 1)[:, 0] if self._with_totals else None
        placement = Placement(starts, lengths, table(widest), self._page_size, tables, totals)
        if self._with_sources:
            ends = padded([(len(x.source.tokens),) for x in spans], size, 1)[:, 0]
            pages, last = (
                self._table([x.source.pages for x in spans], size),
                np.maximum(ends - 1, 0),
            )
            placement = placement.replace(
                source=Placement(last, ends - last, pages, self._page_size)
            )
        return padded([span.tokens for span in spans], size, length), placement

    def source_rows(self, sources: Sequence[Source]) -> Iterator[tuple[Any, Any, Placement]]:
        """Packs them. Each row has its tokens and segment ids, and the place of each token."""
        lengths = [len(source.tokens) for source in sources]
        most = self._source_size(max(*lengths, min(_FULL_SOURCE_ROW, self.source_sizes[-1])))
        for row in pack_windows(list(enumerate(lengths)), most):
            fields = np.zeros((4, self._source_size(sum(n for _, n in row))), np.int32)
            tokens, segment_ids, pages, offsets = fields
            at = 0
            for index, length in row:
                own, (page, offset) = (
                    slice(at, at + length),
                    np.divmod(range(length), self._page_size),
                )
                tokens[own], segment_ids[own] = sources[index].tokens, 1 + segment_ids.max()
                pages[own], offsets[own] = np.take(sources[index].pages, page), offset
                at += length
            real = np.minimum(segment_ids, 1)
            places = Placement(offsets, real, pages[:, None, None], self._page_size)
            yield tokens[None], segment_ids[None], places

    def _source_size(self, length: int) -> int:
        return next(size for size in self.source_sizes if size >= length)

    def _table(self, rows: Sequence[Sequence[int]], size: int) -> np.ndarray:
        width = self._blocks * self._pages_in_block
        return padded(rows, size, width).reshape(size, self._blocks, -1)


def padded(rows: Sequence[Sequence[int]], count: int, length: int) -> np.ndarray:
    array = np.zeros((count, length), np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array


def _part_of(span: Span, part: slice) -> Span:
    targets = span.targets and span.targets[part]
    return span._replace(tokens=span.tokens[part], start=span.start + part.start, targets=targets)
