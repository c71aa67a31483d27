"""How layers share the pages of one pool, whatever the kinds and shapes of their KV caches.

The layers of one kind are divided among a few page tables, which take about as many bytes a token each. A page holds
its tokens for all the layers of one table. So all pages have one size, and any table can use any page.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from headlong.kernels.data import CacheSpec, KVCache, StateSpec, whole_panels
from headlong.kernels.interface import Kernels
from headlong.models.base import Model
from headlong.types.limits import CacheKind, kind_of_table, kinds_with_tables, table_of_states

_MOST_TABLES = 8  # the host's work for each page grows with the number of page tables
_ALIGNMENT = 64  # bytes


def choose_tables(specs: Sequence[CacheSpec], max_model_len: int, *, needs_full: bool = False) -> tuple[CacheKind, ...]:
    """The page tables that waste the least of a page."""
    counts = Counter(kinds_with_tables({spec.kind for spec in specs}, max_model_len, needs_full=needs_full))

    def page_size(kind: CacheKind) -> int:
        return max(map(_size, _divide(_held_by(kind, specs, counts), counts[kind])))

    choices: list[tuple[int, tuple[CacheKind, ...]]] = []
    while not choices or counts.total() <= _MOST_TABLES:
        fullest = max(counts, key=page_size)
        choices.append((page_size(fullest) * counts.total(), tuple(counts.elements())))
        counts[fullest] += 1
    return min(choices, key=lambda choice: choice[0])[1]


def state_table(states: Sequence[StateSpec], page_bytes: int, max_open: int) -> CacheKind:
    return table_of_states(*_state_offsets(states)[-1], page_bytes // torch.float32.itemsize, max_open)


class Run(NamedTuple):
    """Layers of one table and one shape, which lie end to end in each page."""

    table: int
    specs: list[CacheSpec]
    offset: int  # in values
    like: KVCache  # one layer in the back end's own layout

    @property
    def layer_size(self) -> int:
        return self.like.keys.stride(1) + self.like.values.stride(1)

    def view(self, pages: Tensor) -> KVCache:
        def part(like: Tensor, offset: int) -> Tensor:
            size = len(self.specs), len(pages), *like.shape[2:]
            return pages.as_strided(size, (self.layer_size, pages.stride(0), *like.stride()[2:]), offset)

        keys, values = self.like
        return KVCache(part(keys, self.offset), part(values, self.offset + keys.stride(1)))


class PageLayout:
    """Where each of a shard's layers lies in a page."""

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        tables: Sequence[CacheKind],
        kernels: Kernels,
        dtype: torch.dtype,
        states: Sequence[StateSpec] = (),
    ) -> None:
        self.dtype, self.runs, most = dtype, list[Run](), 1
        for kind in dict.fromkeys(tables):
            numbers = [number for number, own in enumerate(tables) if own == kind]
            for number, own in zip(numbers, _divide(_held_by(kind, specs, tables), len(numbers)), strict=True):
                offset = 0
                for shape in dict.fromkeys(spec.shape for spec in own):
                    alike = [spec for spec in own if spec.shape == shape]
                    self.runs.append(run := Run(number, alike, offset, kernels.allocate_cache(1, 2, shape, dtype)))
                    offset += len(alike) * run.layer_size
                most = max(most, offset)
        page_bytes, offsets = most * dtype.itemsize, _state_offsets(states)
        self.state_offsets, (size, self.entry_size) = dict(zip(states, offsets, strict=False)), offsets[-1]
        width = max(kind.least_page_width(size, self.entry_size) for kind in tables)
        page_bytes = max(page_bytes, width * torch.float32.itemsize)
        self.page_bytes = -(-page_bytes // _ALIGNMENT) * _ALIGNMENT

    def describe(self) -> str:
        """Equal for two layouts only if their pages can be exchanged."""
        runs = [(run.table, len(run.specs), run.specs[0].shape, run.offset) for run in self.runs]
        return repr((self.dtype, self.page_bytes, runs, list(self.state_offsets.values())))

    @classmethod
    def of_stage(cls, model: Model, tables: Sequence[CacheKind], dtype: torch.dtype) -> "PageLayout":
        return cls(model.caches(model.own_layers), tables, model.kernels, dtype, model.states(model.own_layers))


def _state_offsets(states: Sequence[StateSpec]) -> list[tuple[int, int]]:
    """Where each layer starts within a state and within a log entry, and last the sizes of those."""
    sizes = ([whole_panels(spec.size) for spec in states], [whole_panels(spec.entry_size) for spec in states])
    return list(zip(*(accumulate(own, initial=0) for own in sizes), strict=True))


def _held_by(kind: CacheKind, specs: Sequence[CacheSpec], tables: Collection[CacheKind]) -> list[CacheSpec]:
    return [spec for spec in specs if kind_of_table(spec.kind, tables) == kind]


def _divide(specs: Sequence[CacheSpec], count: int) -> list[list[CacheSpec]]:
    """Splits layers into groups of about equal size: the largest first, each into the smallest group."""
    groups: list[list[CacheSpec]] = [[] for _ in range(count)]
    for spec in sorted(specs, key=lambda spec: -spec.shape.size):
        min(groups, key=_size).append(spec)
    return groups


def _size(specs: Sequence[CacheSpec]) -> int:
    return sum(spec.shape.size for spec in specs)
