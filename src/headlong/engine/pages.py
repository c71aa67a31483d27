"""The pool of cache pages: reference counts, published pages and their eviction."""

from collections import OrderedDict
from collections.abc import Container
from typing import TypeAlias

from headlong.engine.spill import Spill

Key: TypeAlias = tuple[int, bytes]  # a table, and a digest of the prefix that the page ends
SPILLED = -1  # in place of a page that only the host has


class PagePool:
    """Hands out page numbers. A page is held (its count is above 0), idle (published, but unheld) or free."""

    def __init__(self, num_pages: int, num_host_pages: int = 0) -> None:
        self.spill = Spill(num_host_pages)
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

    def allocate(self, needed: Container[object] = ()) -> int:
        """Takes a free page, or else evicts an idle one. The caller has checked `num_available`."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[key := self._key_of.pop(page)]
            self.spill.save(page, key, needed)
        self.counts[page] = 1
        return page

    def restore(self, keys: list[Key], kept: list[int]) -> None:
        """Brings spilled pages back as idle ones, without evicting each other or the `kept`."""
        held, needed = list(kept), set(keys)
        for page in kept:
            self.retain(page)
        for key in keys:
            held.append(page := self.allocate(needed))
            self.spill.load(page, key)
            self.publish(page, key)
        for page in held:
            self.release(page)

    def is_held(self, page: int) -> bool:
        return page != SPILLED and self.counts[page] > 0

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

    def can_serve(self, key: Key) -> bool:
        return key in self._page_of or key in self.spill

    def page_of(self, key: Key) -> int:
        return self._page_of.get(key, SPILLED)
