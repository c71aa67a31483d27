"""The KV cache manager: page allocation, prefix caching and copy on write, across all of a sequence's page tables."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from headlong.engine.cache.disk import DiskPool
from headlong.engine.cache.keys import PageKeys
from headlong.engine.cache.kinds import CrossManager, FullManager, KindManager, WindowManager
from headlong.engine.cache.page_table import PageTable
from headlong.engine.cache.pool import Key, PagePool
from headlong.engine.cache.recurrent import RecurrentManager
from headlong.engine.sequence import Sequence
from headlong.types.limits import CacheKind, CrossCache, FullCache, Limits, RecurrentCache, WindowCache
from headlong.types.steps import StepPlan

_MANAGERS: dict[type[CacheKind], type[KindManager]] = {
    FullCache: FullManager,
    WindowCache: WindowManager,
    CrossCache: CrossManager,
    RecurrentCache: RecurrentManager,
}


class Hit(NamedTuple):
    """A prefix cache hit for a waiting sequence."""

    num_pages: int
    num_tokens: int  # may end inside the last page, which must then be copied before it is written
    found: list[list[Key]]  # for each page table, the pages that it takes
    pending: bool  # a running sequence is about to publish more


class KVCacheManager:
    """Each of `limits.tables` has a manager of its kind, and all take their pages from one pool."""

    def __init__(self, limits: Limits, *, reuse_prefixes: bool, disk: DiskPool | None = None) -> None:
        self.limits, self.page_size = limits, limits.page_size
        self.pool = PagePool(limits.num_pages, limits.num_host_pages, disk)
        self._keys = keys = PageKeys(limits, reuse_prefixes)
        self.managers = [_MANAGERS[type(kind)](i, self.pool, keys, limits) for i, kind in enumerate(limits.tables)]
        self._advancing = [manager for manager in self.managers if manager.advances]
        self._planning = [manager for manager in self.managers if manager.plans]
        self._computed_by: dict[bytes, Sequence] = {}  # keys of admitted but uncomputed pages, and who computes them

    def look_up(self, sequence: Sequence) -> Hit:
        """Finds the longest cached prefix that every page table can serve."""
        # Cached pages hold no logits, so a prompt that needs log-probs must run every token that is not yet scored.
        usable = len(sequence.group.prompt_scores) // self.page_size if sequence.scoring else None
        keys = self._keys.extend(sequence)[:usable]
        first, *unsure = self.managers
        most = first.longest_hit(sequence, len(keys))
        count = self._before_images(sequence, most)
        while unsure:
            asked, longer = unsure.pop(0), count
            own = asked.longest_hit(sequence, count)
            if (count := self._before_images(sequence, own)) < longer:  # a window may lack the shorter hit's pages
                unsure = [
                    m for m in self.managers if m in unsure or not (m.serves_shorter or (m is asked and count == own))
                ]
        num_tokens = min(count * self.page_size, len(sequence.tokens) - 1)  # the last token runs, for its logits
        found = [manager.find(sequence, count, num_tokens) for manager in self.managers]
        # A hit that another table has cut short may grow once the first table's next page is computed.
        owners = (self._computed_by.get(keys[index]) for index in (count, most) if index < len(keys))
        pending = any(map(sequence.may_wait_for, owners)) or any(
            manager.is_pending(sequence, own) for manager, own in zip(self.managers, found, strict=True)
        )
        return Hit(count, num_tokens, found, pending)

    def cost(self, sequence: Sequence, hit: Hit) -> int:
        """How far attaching the sequence lowers the pool's `num_available`."""
        return sum(
            len(found) - sum(map(self.pool.is_held, found)) + manager.num_to_allocate(sequence, found, hit.num_tokens)
            for manager, found in zip(self.managers, hit.found, strict=True)
        )

    def fetch(self, hit: Hit) -> bool:
        """Loads some of a hit's pages from disk, and returns False once it can be attached. Look it up again if not."""
        return self.pool.fetch([key for found in hit.found for key in found])

    def attach(self, sequence: Sequence, hit: Hit) -> None:
        """Gives a sequence pages for its known tokens."""
        self.pool.restore([key for found in hit.found for key in found])
        sequence.tables = [PageTable(manager.number) for manager in self.managers]
        for manager, found in zip(self.managers, hit.found, strict=True):
            manager.attach(sequence, list(map(self.pool.page_of, found)), hit.num_tokens)
        sequence.num_published = hit.num_tokens // self.page_size
        sequence.num_computed = hit.num_tokens
        sequence.backlog = len(sequence.tokens) - hit.num_tokens
        self._note_change(sequence)
        self.grow(sequence, len(sequence.tokens))  # only now, as an allocation could have evicted a hit
        for key in sequence.page_keys[hit.num_pages :]:
            self._computed_by.setdefault(key, sequence)

    def fork(self, child: Sequence, parent: Sequence, num_tokens: int) -> int:
        """Shares the first `num_tokens` of `parent`'s KV cache with `child`. Returns how many were shared already."""
        child.tables = child.tables or [PageTable(manager.number) for manager in self.managers]
        common = max(manager.fork(child, parent, num_tokens) for manager in self.managers)
        child.num_published = min(parent.num_published, num_tokens // self.page_size)
        child.num_computed = num_tokens
        self._note_change(child)
        return common * self.page_size

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Extends a sequence's pages towards `num_tokens`, or changes nothing and returns False."""
        if num_tokens <= sequence.capacity:
            return True
        missing = [
            max(0, manager.end_page(sequence, sequence.num_computed, num_tokens) - len(table.pages))
            for manager, table in zip(self.managers, sequence.tables, strict=True)
        ]
        if sum(missing) > self.pool.num_available:
            return False
        for table, count in zip(sequence.tables, missing, strict=True):
            table.pages += [self.pool.allocate() for _ in range(count)]
        self._note_change(sequence)
        return True

    def finish_plan(self, plan: StepPlan, sequences: list[Sequence]) -> None:
        """Adds the work on pages that goes with a step, given the sequence of each entry."""
        for manager in self._planning:
            manager.finish_plan(plan, sequences)
        plan.transfers.extend(self.pool.take_transfers())

    def advance(self, sequence: Sequence) -> None:
        """Called as one of its steps is read, before it gets that step's tokens."""
        if sequence.num_computed // self.page_size > sequence.num_published:
            self.publish(sequence)
        for manager in self._advancing:
            manager.advance(sequence, min(sequence.num_computed, sequence.num_final))

    def publish(self, sequence: Sequence) -> None:
        """Adds the pages that finished steps have filled to the prefix cache."""
        num_full = min(sequence.num_computed, sequence.num_final) // self.page_size
        for key in self._keys.extend(sequence)[sequence.num_published : num_full]:
            for manager in self.managers:
                manager.publish(sequence, sequence.num_published, key)
            self._computed_by.pop(key, None)
            sequence.num_published += 1
        if not self._keys.has_keys(sequence):  # so that its next tokens do not come here again
            sequence.num_published = num_full

    def detach(self, sequence: Sequence) -> None:
        for key in sequence.page_keys[sequence.num_published :]:
            if self._computed_by.get(key) is sequence:
                del self._computed_by[key]
        for manager in self.managers:
            manager.detach(sequence)
        sequence.tables, sequence.capacity = [], 0

    def num_held_without(self, sequences: Collection[Sequence]) -> int:
        """How many pages would still be held if these sequences released theirs."""
        if not sequences:
            return self.pool.num_held
        holds = Counter(page for sequence in sequences for table in sequence.tables for page in table.held)
        return self.pool.num_held - sum(self.pool.counts[page] == count for page, count in holds.items())

    def _before_images(self, sequence: Sequence, count: int) -> int:
        """Shortens a hit of so many pages, so that it does not end inside an image whose tokens see each other."""
        for span in reversed(sequence.images) if self.limits.vision and self.limits.vision.is_bidirectional else ():
            if span.start < count * self.page_size < span.end:
                count = span.start // self.page_size
        return count

    def _note_change(self, sequence: Sequence) -> None:
        sequence.capacity = min(manager.capacity(sequence) for manager in self.managers)
        sequence.tables_changed = True
