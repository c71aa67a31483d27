"""The cross-attention KV cache: the pages of a source (an encoder's input), which are shared and reused only whole."""

from typing import NamedTuple

from headlong.engine.cache.page_table import PageTable
from headlong.engine.cache.pool import Key, PagePool
from headlong.engine.sequence import Sequence
from headlong.types.steps import Limits


class SourceHit(NamedTuple):
    pages: list[int]  # all of them, or none
    cost: int  # how far attaching lowers the pool's `num_available`
    pending: bool = False  # a running sequence is about to publish them
    spilled: tuple[Key, ...] = ()  # the keys of the pages that are SPILLED


class Sources:
    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self._pool = pool
        self._page_size = limits.page_size
        self._table = len(limits.windows)
        self._encoders: dict[bytes, Sequence] = {}  # for each source, the sequence that will encode it
        self._unpublished: dict[Sequence, bytes] = {}

    def look_up(self, sequence: Sequence, root: bytes) -> SourceHit:
        """`root` is a digest of the source and of everything else that affects its keys and values."""
        keys = self._keys(sequence, root)
        if sequence.group.owes_encoder_output:  # the pages do not hold that output, so the encoder must run
            return SourceHit([], len(keys))
        if not all(map(self._pool.can_serve, keys)):
            return SourceHit([], len(keys), sequence.may_wait_for(self._encoders.get(root)))
        pages = [self._pool.page_of(key) for key in keys]
        spilled = tuple(key for key in keys if not self._pool.has(key))
        return SourceHit(pages, sum(not self._pool.is_held(page) for page in pages), spilled=spilled)

    def retain(self, sequence: Sequence, pages: list[int]) -> None:
        for page in pages:
            self._pool.retain(page)
        sequence.source_table = PageTable(self._table, 0)
        sequence.source_table.start_at(0, pages)

    def allocate(self, sequence: Sequence, root: bytes) -> None:
        assert sequence.request.source is not None
        sequence.source_table = PageTable(self._table, 0)
        sequence.source_table.start_at(0, [self._pool.allocate() for _ in self._keys(sequence, root)])
        sequence.num_to_encode = sequence.request.source.length
        self._unpublished[sequence] = root
        self._encoders.setdefault(root, sequence)

    def publish(self, sequence: Sequence) -> None:
        """Offers the pages for reuse. Call it once the sequence has sampled, which shows that they hold no NaN."""
        if sequence in self._unpublished and sequence.source_table:
            for page, key in zip(
                sequence.source_table.pages, self._keys(sequence, self._settle(sequence)), strict=True
            ):
                self._pool.publish(page, key)

    def detach(self, sequence: Sequence) -> None:
        if sequence in self._unpublished:
            self._settle(sequence)
        if sequence.source_table:
            sequence.source_table.shorten(0, self._pool)
        sequence.source_table, sequence.num_to_encode = None, 0

    def _settle(self, sequence: Sequence) -> bytes:
        root = self._unpublished.pop(sequence)
        if self._encoders.get(root) is sequence:
            del self._encoders[root]
        return root

    def _keys(self, sequence: Sequence, root: bytes) -> list[Key]:
        length = sequence.request.source.length if sequence.request.source else 0
        return [(self._table, root + start.to_bytes(4)) for start in range(0, length, self._page_size)]
