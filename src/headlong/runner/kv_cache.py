"""The paged KV cache (PagedAttention) on a rank: how layers share its pages, and offloading pages to host memory.

Layers with the same sliding window are split into groups of equal size. A page holds its tokens for all the layers of
one group, and each group has its own page table. So a page that slides out of a window can be reused by any group.
"""

import itertools
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from headlong.kernels.data import KVCache, LayerCache
from headlong.types.steps import Transfer

_MOST_TABLES = 8  # the host's work for each page grows with the number of page tables


class CacheLayout(NamedTuple):
    depth: int  # layers in a page
    places: list[tuple[int, int, int]]  # for each layer: its page table, its index within a page, and its window

    def views(self, cache: KVCache, page_tables: list[Tensor]) -> list[LayerCache]:
        return [cache.layer(place, page_tables[table], window) for table, place, window in self.places]


def choose_tables(layer_windows: list[int], max_model_len: int) -> tuple[int, ...]:
    """The window of each page table, for the group size that wastes the least space on padding layers."""
    counts = Counter(window if window < max_model_len else 0 for window in layer_windows)
    choices = {
        depth: tuple(window for window, count in sorted(counts.items()) for _ in range(-(-count // depth)))
        for depth in range(len(layer_windows), 0, -1)
    }
    few = [depth for depth, tables in choices.items() if len(tables) <= max(_MOST_TABLES, len(counts))]
    return choices[min(few, key=lambda depth: depth * len(choices[depth]))]


def lay_out(layer_windows: list[int], windows: tuple[int, ...]) -> CacheLayout:
    """Assigns layers to page tables. One whose window has no table goes in a table that keeps all its pages."""
    places, seen = [], Counter[int]()
    for own in layer_windows:
        window = own if own in windows else 0
        place, turn = divmod(seen[window], windows.count(window))
        places.append((windows.index(window) + turn, place, own))
        seen[window] += 1
    return CacheLayout(1 + max(place for _, place, _ in places), places)


_CHUNK_BYTES = 1 << 28  # PyTorch rounds pinned memory up to a power of two, so it is allocated in such chunks
_STAGING_BYTES = 1 << 26  # each for keys and for values; taken from the slack that sizing leaves beside the KV cache


class HostPages:
    def __init__(self, cache: KVCache, num_places: int) -> None:
        self._pairs = [(own, _allocate_like(own[:, 0], num_places)) for own in cache]
        self._rings = [_StagingRing(own[:, 0]) for own in cache] if num_places and cache.keys.is_cuda else None

    def transfer(self, transfers: list[Transfer]) -> None:
        for transfer, (index, (own, places)) in itertools.product(transfers, enumerate(self._pairs)):
            page, place, ring = own[:, transfer.page], places[transfer.place], self._rings and self._rings[index]
            if ring:
                (ring.save if transfer.to_host else ring.load)(page, place)
            elif transfer.to_host:
                place.copy_(page)
            else:
                page.copy_(place)


class _StagingRing:
    """Offloads GPU pages on a side stream through a ring of staging buffers, so a step can reuse a page at once."""

    def __init__(self, like: Tensor) -> None:
        copies = like.new_empty(max(1, min(_STAGING_BYTES // like.nbytes, 64)), *like.shape)
        self._ring = itertools.cycle([(copy, torch.cuda.Event()) for copy in copies])
        self._stream = torch.cuda.Stream()

    def save(self, page: Tensor, place: Tensor) -> None:
        (copy, gone), main = next(self._ring), torch.cuda.current_stream()
        main.wait_event(gone)
        copy.copy_(page)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            place.copy_(copy, non_blocking=True)
            gone.record()

    def load(self, page: Tensor, place: Tensor) -> None:
        torch.cuda.current_stream().wait_stream(self._stream)
        page.copy_(place, non_blocking=True)


def _allocate_like(page: Tensor, count: int) -> list[Tensor]:
    step = max(1, _CHUNK_BYTES // page.nbytes)
    sizes = [min(step, count - start) for start in range(0, count, step)]
    return [own for size in sizes for own in torch.empty(size, *page.shape, dtype=page.dtype, pin_memory=page.is_cuda)]
