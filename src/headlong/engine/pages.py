"""The pool of cache pages: reference counts, published pages and their eviction."""

from collections import OrderedDict
from typing import TypeAlias

Key: TypeAlias = tuple[int, bytes]  # a table, and a digest of the prefix that the page ends


class PagePool:
    """Hands out page numbers. A page is held (its count is above 0), idle (published, but unheld) or free."""

    def __init__(self, num_pages: int) -> None:
        self.counts = [0] * num_pages
        # A stack, so that a CPU touches new memory only when it has used all the old.
        self._free = list(reversed(range(num_pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def num_held(self) -> int:
        return len(self.counts) - self.num_available

    def allocate(self) -> int:
        """Takes a free page, or else evicts an idle one. The caller has checked `num_available`."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.counts[page] = 1
        return page

    def retain(self, page: int) -> None:
        if self.counts[page] == 0:
            del self._idle[page]
        self.counts[page] += 1

    def release(self, page: int) -> None:
        self.counts[page] -= 1
        if self.counts[page] == 0:
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: Key) -> None:
        """Offers a full page for reuse; it is never written again. The first page to claim a key keeps it."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def has(self, key: Key) -> bool:
        return key in self._page_of

    def page_of(self, key: Key) -> int:
        return self._page_of[key]
