"""Who owns which page of the KV pool, and which idle pages still hold a useful prefix."""

import array
import collections
import hashlib
from collections.abc import Iterable, Sequence


class PagePool:
    """A page is free, or held by one or more sequences, or idle: unheld but remembered by its
    content, until its room is needed."""

    def __init__(self, num_pages: int, first_pages: int) -> None:
        """Pages from `first_pages` on are taken only when no other is left, even an idle one."""
        self.num_pages = num_pages
        self._free = list(reversed(range(first_pages)))
        self._untouched = first_pages
        self.holders: collections.Counter[int] = collections.Counter()
        self.unfilled: set[int] = set()
        """Held pages whose content is known, but still to be computed by any of their holders."""
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._keys_of: dict[int, list[bytes]] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle) + self.num_pages - self._untouched

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._idle:
            page, _ = self._idle.popitem(last=False)
            self._forget(page)
        else:
            assert self._untouched < self.num_pages
            page, self._untouched = self._untouched, self._untouched + 1
        self.holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self.holders[page] += 1

    def drop(self, pages: Sequence[int]) -> None:
        # Last pages first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page in self.unfilled:
                    self.unfilled.remove(page)
                    self._forget(page)
                if page in self._keys_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def remember(self, keys: Sequence[bytes], pages: Sequence[int]) -> None:
        for key, page in zip(keys, pages, strict=False):
            if key not in self._page_of:
                self._page_of[key] = page
                self._keys_of.setdefault(page, []).append(key)

    def knows(self, key: bytes) -> bool:
        return key in self._page_of

    def look_up(self, keys: Sequence[bytes]) -> list[int]:
        """The pages of the longest remembered prefix."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def _forget(self, page: int) -> None:
        for key in self._keys_of.pop(page, ()):
            del self._page_of[key]


def page_keys(tokens: Sequence[int], page_size: int, context: bytes = b"") -> list[bytes]:
    """For each page, the last perhaps partial, a digest of all tokens up to its end, and of
    whatever else they stand for."""
    digest, keys = hashlib.blake2b(context, digest_size=16), []
    for start in range(0, len(tokens), page_size):
        digest.update(array.array("i", tokens[start : start + page_size]))
        keys.append(digest.digest())
    return keys
