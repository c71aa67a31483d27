"""How a model's layers share one pool of pages.

Layers with the same window are dealt into groups of one size. A page holds its tokens for as many layers as a group
has, and each group has a page table of its own. So a page that a window has left behind can serve any group.
"""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from headlong.kernels.data import KVCache, LayerCache

_MOST_TABLES = 8  # the host's work for each page grows with them


class CacheLayout(NamedTuple):
    depth: int  # layers in a page
    places: list[tuple[int, int, int]]  # for each layer: its table, its place in a page, and its window

    def views(self, cache: KVCache, page_tables: list[Tensor]) -> list[LayerCache]:
        return [cache.layer(place, page_tables[table], window) for table, place, window in self.places]


def choose_tables(layer_windows: list[int], max_model_len: int) -> tuple[int, ...]:
    """The tables' windows, for the size of group that leaves the fewest places empty."""
    counts = Counter(window if window < max_model_len else 0 for window in layer_windows)
    choices = {
        depth: tuple(window for window, count in sorted(counts.items()) for _ in range(-(-count // depth)))
        for depth in range(len(layer_windows), 0, -1)
    }
    few = [depth for depth, tables in choices.items() if len(tables) <= max(_MOST_TABLES, len(counts))]
    return choices[min(few, key=lambda depth: depth * len(choices[depth]))]


def lay_out(layer_windows: list[int], windows: tuple[int, ...]) -> CacheLayout:
    """A layer whose window has no table goes in one that keeps all its pages."""
    places, seen = [], Counter[int]()
    for own in layer_windows:
        window = own if own in windows else 0
        place, turn = divmod(seen[window], windows.count(window))
        places.append((windows.index(window) + turn, place, own))
        seen[window] += 1
    return CacheLayout(1 + max(place for _, place, _ in places), places)
