"""Which pages each sequence holds: growth, prefix reuse and copy on write."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from headlong.engine.pages import PagePool
from headlong.engine.sequence import Sequence
from headlong.types.messages import Job


class Hit(NamedTuple):
    """The cached start of a waiting sequence."""

    pages: list[int]
    num_tokens: int  # may end inside the last page, which must then be copied before it is written
    num_new_pages: int  # how far attaching the sequence lowers the pool's `num_available`
    grows: bool  # a running sequence is about to publish the next page


class Cache:
    def __init__(self, num_pages: int, page_size: int, *, reuse_prefixes: bool) -> None:
        self.pool = PagePool(num_pages)
        self.page_size = page_size
        self._reuse_prefixes = reuse_prefixes
        self._promised: dict[bytes, Sequence] = {}  # keys of admitted but uncomputed pages, and who computes them

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def look_up(self, sequence: Sequence) -> Hit:
        pages: list[int] = []
        grows = False
        # A page brings no logits with it, so a prompt that is being scored runs all that has not been yet.
        usable = len(sequence.group.prompt_scores) // self.page_size if sequence.scoring else None
        for key in self._extend_keys(sequence)[:usable]:
            if (page := self.pool.find(key)) is None:
                grows = key in self._promised
                break
            pages.append(page)
        # The last token always runs, for its logits.
        num_tokens = min(len(pages) * self.page_size, len(sequence.tokens) - 1)
        num_idle = sum(self.pool.counts[page] == 0 for page in pages)
        num_fresh = self.pages_for(len(sequence.tokens)) - num_tokens // self.page_size
        return Hit(pages, num_tokens, num_idle + num_fresh, grows)

    def attach(self, sequence: Sequence, hit: Hit) -> None:
        """Gives a sequence pages for all its known tokens."""
        for page in hit.pages:
            self.pool.retain(page)
        num_shared = hit.num_tokens // self.page_size
        sequence.pages = hit.pages[:num_shared]
        sequence.num_published = num_shared
        sequence.num_computed = hit.num_tokens
        sequence.backlog = len(sequence.tokens) - hit.num_tokens
        self.grow(sequence, len(sequence.tokens))
        for key in sequence.page_keys[len(hit.pages) :]:
            self._promised.setdefault(key, sequence)
        sequence.page_to_copy = hit.pages[-1] if len(hit.pages) > num_shared else None

    def share(self, child: Sequence, parent: Sequence, num_tokens: int) -> int:
        """Gives `child` the first computed tokens of `parent`. Returns how many it had in common already."""
        num_full = num_tokens // self.page_size
        common = min(num_full, len(child.pages))
        while common and child.pages[common - 1] != parent.pages[common - 1]:  # beams differ only near their ends
            common -= 1
        for page in parent.pages[common : self.pages_for(num_tokens)]:
            self.pool.retain(page)
        self._shorten(child, common)
        child.pages += parent.pages[common:num_full]
        child.page_to_copy = parent.pages[num_full] if num_tokens % self.page_size else None
        child.num_published = min(parent.num_published, num_full)
        child.num_computed = num_tokens
        return common * self.page_size

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Extends a sequence's pages to hold `num_tokens`, or changes nothing and returns False."""
        missing = self.pages_for(num_tokens) - len(sequence.pages)
        if missing > self.pool.num_available:
            return False
        for _ in range(missing):
            sequence.pages.append(self.pool.allocate())
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers for reuse the pages that finished steps have filled."""
        num_full = sequence.num_computed // self.page_size
        if num_full > sequence.num_published and self._is_keyed(sequence):
            keys = self._extend_keys(sequence)
            for index in range(sequence.num_published, num_full):
                self.pool.publish(sequence.pages[index], keys[index])
                self._promised.pop(keys[index], None)
            sequence.num_published = num_full

    def detach(self, sequence: Sequence) -> None:
        for key in sequence.page_keys[sequence.num_published :]:
            if self._promised.get(key) is sequence:
                del self._promised[key]
        if sequence.page_to_copy is not None:
            self.pool.release(sequence.page_to_copy)
            sequence.page_to_copy = None
        self._shorten(sequence, 0)

    def num_held_without(self, sequences: Iterable[Sequence]) -> int:
        """How many pages would still be held if these sequences let go."""
        holds = Counter(page for sequence in sequences for page in sequence.pages)
        return self.pool.num_held - sum(self.pool.counts[page] == count for page, count in holds.items())

    def _shorten(self, sequence: Sequence, num_pages: int) -> None:
        # Last page first: eviction then shortens a prefix from its end, and what remains can still be found.
        while len(sequence.pages) > num_pages:
            self.pool.release(sequence.pages.pop())
        sequence.num_pages_sent = min(sequence.num_pages_sent, num_pages)

    def _is_keyed(self, sequence: Sequence) -> bool:
        """Even without prefix reuse, one request's sequences find each other's pages."""
        return self._reuse_prefixes or sequence.job.width > 1

    def _extend_keys(self, sequence: Sequence) -> list[bytes]:
        """A key for each full page of known tokens. Each digests the one before, so it names the whole prefix."""
        job, keys, size = sequence.job, sequence.page_keys, self.page_size
        if self._is_keyed(sequence):
            for start in range(len(keys) * size, len(sequence.tokens) - size + 1, size):
                digest = hashlib.sha256(keys[-1] if keys else self._root_key(job))
                digest.update(array("i", sequence.tokens[start : start + size]))
                if job.marks and (marks := [(i, job.marks[i]) for i in range(start, start + size) if i in job.marks]):
                    digest.update(repr(marks).encode())
                keys.append(digest.digest())
        return keys

    def _root_key(self, job: Job) -> bytes:
        return hashlib.sha256(repr((job.adapter, None if self._reuse_prefixes else job.id)).encode()).digest()
