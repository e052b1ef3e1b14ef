"""The pages of an encoder-decoder's sources. Samples and beams of one source share them."""

import array
from collections.abc import Sequence

from ..core.arithmetic import cdiv
from .batches import Source
from .pages import PagePool, page_keys


class Sources:
    """Takes pages from the pool that the outputs use, and lists the sources still to be encoded."""

    def __init__(self, pool: PagePool, page_size: int, shares: bool) -> None:
        self._pool, self._size, self._shares = pool, page_size, shares
        self.pending: list[Source] = []

    def hold_cached(self, tokens: Sequence[int]) -> list[int]:
        """All of its pages, or none."""
        keys = self._keys(tokens)
        found = self._pool.look_up(keys)
        found = found if len(found) == len(keys) else []
        self._pool.hold(found)
        return found

    def add(self, tokens: Sequence[int]) -> list[int]:
        pages = [self._pool.take() for _ in range(cdiv(len(tokens), self._size))]
        self._pool.remember(self._keys(tokens), pages)
        self.pending += [Source(tokens, pages)] if pages else []
        return pages

    def pending_tokens(self) -> int:
        return sum(len(source.tokens) for source in self.pending)

    def _keys(self, tokens: Sequence[int]) -> list[bytes]:
        """Each page depends on the whole source, since the encoder looks ahead."""
        return page_keys(tokens, self._size, b"source" + as_bytes(tokens)) if self._shares else []


def as_bytes(tokens: Sequence[int]) -> bytes:
    """With their number first, so that nothing which follows can pass for a part of them."""
    return array.array("i", [len(tokens), *tokens]).tobytes()
