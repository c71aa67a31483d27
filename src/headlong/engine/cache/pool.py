"""The pool of KV cache pages: reference counts, prefix caching, eviction, and spilling to host memory and to disk."""

from collections import OrderedDict
from collections.abc import Container, Hashable
from typing import TypeAlias

from headlong.engine.cache.disk import DiskPool
from headlong.types.steps import Transfer

Key: TypeAlias = tuple[int, bytes]  # a page table's number, and a digest of the prefix that ends with the page


class PagePool:
    """Allocates page numbers. A page is held (referenced), idle (in the prefix cache, but unreferenced) or free."""

    def __init__(self, num_pages: int, num_host_pages: int = 0, disk: DiskPool | None = None) -> None:
        self._host, self._disk = HostPool(num_host_pages), disk
        self._transfers: list[Transfer] = []  # they run in order, before any page is next written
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
            self._transfers += self._host.save(page, key, needed)
            if self._disk and page in self._disk.unsaved:
                self._transfers.append(self._disk.save(page, key))
        self.counts[page] = 1
        return page

    def restore(self, keys: list[Key]) -> None:
        """Reloads those of these pages that are in host memory, as idle ones, without evicting any of them."""
        if not (spilled := dict.fromkeys(key for key in keys if key not in self._page_of)):
            return
        held = [self._page_of[key] for key in keys if key not in spilled]
        for page in held:
            self.retain(page)
        for key in spilled:
            held.append(page := self.allocate(spilled))
            self._transfers.append(self._host.load(page, key))
            self.publish(page, key)
        for page in held:
            self.release(page)

    def fetch(self, keys: list[Key]) -> bool:
        """As `restore`, for one batch of those that are only on disk. Returns False if there are none.

        A page that cannot be read is forgotten.
        """
        if not self._disk:
            return False
        if not (wanted := [key for key in keys if key not in self._page_of and key not in self._host]):
            return False
        held, needed = [self._page_of[key] for key in keys if key in self._page_of], set(keys)
        for page in held:
            self.retain(page)
        loading = {self.allocate(needed): key for key in wanted[: self._disk.batch_size]}
        self._transfers += [self._disk.load(page, key) for page, key in loading.items()]
        failed = set(self._disk.transfer_now(self.take_transfers()))
        for page, key in loading.items():
            if page in failed:
                self._disk.forget(key)
            else:
                self.publish(page, key)
        for page in reversed([*held, *loading]):
            self.release(page)
        return True

    @property
    def has_unsaved(self) -> bool:
        return bool(self._disk and self._disk.unsaved)

    def save_batch(self) -> None:
        """Writes the oldest of the idle pages that the disk may lack."""
        assert self._disk is not None
        self._transfers += [self._disk.save(page, self._key_of[page]) for page in self._disk.next_to_save()]
        self._disk.transfer_now(self.take_transfers())

    def save_all(self) -> None:
        """Writes the whole prefix cache, and waits for the disk."""
        if self._disk:
            self._disk.unsaved |= dict.fromkeys(page for page in reversed(self._key_of) if self.counts[page])
            self.save_batch()
            while self.has_unsaved:
                self.save_batch()

    def take_transfers(self) -> list[Transfer]:
        transfers, self._transfers = self._transfers, []
        return transfers

    def is_held(self, key: Key) -> bool:
        return key in self._page_of and self.counts[self._page_of[key]] > 0

    def retain(self, page: int) -> None:
        if self.counts[page] == 0:
            self._end_idle(page)
        self.counts[page] += 1

    def release(self, page: int) -> None:
        self.counts[page] -= 1
        if self.counts[page] == 0:
            if page in self._key_of:
                self._idle[page] = None
                if self._disk:
                    self._disk.unsaved[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: Key) -> None:
        """Adds a full page to the prefix cache; it is never written again. A held page keeps its key.

        An idle one gives way, or it would be evicted before the newer pages that follow it, and cut them off.
        """
        self.discard(key)
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def discard(self, key: Key) -> None:
        """Frees the key's page, if that is idle."""
        if (page := self._page_of.get(key, -1)) in self._idle:
            self._end_idle(page)
            del self._page_of[key], self._key_of[page]
            self._free.append(page)

    def can_serve(self, key: Key) -> bool:
        return key in self._page_of or key in self._host or (self._disk is not None and key in self._disk)

    def page_of(self, key: Key) -> int:
        return self._page_of[key]

    def _end_idle(self, page: int) -> None:
        del self._idle[page]
        if self._disk:
            self._disk.unsaved.pop(page, None)


class HostPool:
    """The pages that were evicted to host memory."""

    def __init__(self, num_pages: int) -> None:
        self._free = list(reversed(range(num_pages)))
        self._host_page_of: OrderedDict[Hashable, int] = OrderedDict()  # least recently used first

    def __contains__(self, key: Hashable) -> bool:
        return key in self._host_page_of

    def save(self, page: int, key: Hashable, needed: Container[Hashable]) -> list[Transfer]:
        """If the host is full, it replaces its oldest page that is not `needed`, if any."""
        if key in self._host_page_of:  # the host still has it, and a published page never changes
            self._host_page_of.move_to_end(key)
            return []
        if not self._free and (oldest := next((own for own in self._host_page_of if own not in needed), None)):
            self._free.append(self._host_page_of.pop(oldest))
        if not self._free:
            return []
        host_page = self._host_page_of[key] = self._free.pop()
        return [Transfer(page, host_page, saves=True)]

    def load(self, page: int, key: Hashable) -> Transfer:
        self._host_page_of.move_to_end(key)
        return Transfer(page, self._host_page_of[key], saves=False)
