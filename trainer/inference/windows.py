"""A sequence's pages in the layers that see only its last tokens. Older ones are given back."""

from collections.abc import Mapping, Sequence

from ..core.arithmetic import cdiv
from .pages import PagePool


def pages_in_window(window: int, page_size: int) -> int:
    """The most that a sequence needs at once, to advance by two tokens."""
    return cdiv(window - 1, page_size) + 2


class WindowPages:
    """One sequence's pages in the pool of one window. They are taken as it reaches them, so a
    prompt may be longer than the pool."""

    def __init__(self, pool: PagePool, window: int, page_size: int) -> None:
        self.pool, self.window, self._size = pool, window, page_size
        self.table: list[int] = []
        """As for any layer, but that those before `first` are gone, and any page stands in."""
        self.first = 0
        self.copy_from: list[int] = []
        """A page that it holds until its partial last page has been copied from that."""

    @property
    def held(self) -> list[int]:
        return self.table[self.first :]

    def cover(self, length: int) -> int:
        """Takes pages for so many tokens, while there are any. Returns how many have room."""
        while len(self.table) * self._size < length and self.pool.available:
            self.table.append(self.pool.take())
        return min(length, len(self.table) * self._size)

    def slide(self, position: int, length: int) -> None:
        """Keeps what the tokens from `position` to `length` see. No program may yet be given the
        table as it was."""
        end = cdiv(length, self._size)
        first = min(self._first_seen(position // self._size), end)
        self.pool.drop(self.table[max(end, self.first) :] + self.copy_from)
        del self.table[end:]
        self.pool.drop(self.table[self.first : first])
        self.first, self.copy_from = first, []

    def remember(self, keys: Sequence[bytes], start: int, stop: int) -> None:
        """Offers the pages from `start` to `stop`, which are filled, to other sequences."""
        own = slice(max(start, self.first), stop)
        self.pool.remember(keys[own], self.table[own])

    def can_skip_to(self, keys: Sequence[bytes], page: int) -> bool:
        return all(map(self.pool.knows, reversed(keys[self._first_seen(page) : page])))

    def skip_to(self, keys: Sequence[bytes], page: int) -> None:
        """Swaps its pages for those of other sequences that `page` sees before itself."""
        first = self._first_seen(page)
        found = self.pool.look_up(keys[first:page])
        self.pool.hold(found)
        self.pool.drop(self.held)
        self.table, self.first = [0] * first + found, first

    def _first_seen(self, page: int) -> int:
        """From the start of `page`, since that is where a sequence with the same prefix goes on."""
        return max(0, page * self._size - self.window + 1) // self._size


class Windows:
    """The same for all of a model's windows together. Most models have none, or one."""

    def __init__(self, pools: Mapping[int, PagePool], page_size: int = 1) -> None:
        self.each = [WindowPages(pool, window, page_size) for window, pool in pools.items()]

    def tables(self) -> dict[int, Sequence[int]]:
        return {pages.window: pages.table for pages in self.each}

    def cover(self, length: int) -> int:
        for pages in self.each:
            length = pages.cover(length)
        return length

    def slide(self, position: int, length: int) -> None:
        for pages in self.each:
            pages.slide(position, length)

    def remember(self, keys: Sequence[bytes], start: int, stop: int) -> None:
        for pages in self.each:
            pages.remember(keys, start, stop)

    def skip(self, keys: Sequence[bytes], start: int, stop: int) -> int:
        """Goes from page `start` to the last one up to `stop` whose windows are still cached, and
        returns that."""
        for page in range(stop, start, -1):
            if all(pages.can_skip_to(keys, page) for pages in self.each):
                for pages in self.each:
                    pages.skip_to(keys, page)
                return page
        return start

    def copies(self, keys: Sequence[bytes], length: int) -> dict[int, tuple[int, int]] | None:
        """For each window, a cached page with the last of `keys`, and its own page to copy that
        to. None if one is missing, or if `length` tokens have no room."""
        if not all(pages.pool.knows(keys[-1]) for pages in self.each):
            return None
        for pages in self.each:
            pages.copy_from = pages.pool.look_up(keys[-1:])
            pages.pool.hold(pages.copy_from)
        if self.cover(length) == length:
            return {x.window: (x.copy_from[0], x.table[len(keys) - 1]) for x in self.each}
        for pages in self.each:
            pages.pool.drop(pages.copy_from)
            pages.copy_from = []
        return None
