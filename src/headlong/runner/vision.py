"""The vision tower's pass over whole images, and the cache of its outputs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headlong.kernels.data import Batch, Entries, Rows
from headlong.layers.patches import Patches
from headlong.models.vision.base import VisionTower
from headlong.runner.adapters import AdapterPool
from headlong.runner.transfers import to_device
from headlong.types.images import ImageEncoding, Pixels, VisionInfo
from headlong.types.limits import Limits
from headlong.types.steps import StepPlan


class TowerPass:
    """The engine decides what is encoded and what is evicted. Images with one adapter share a pass, if they fit."""

    def __init__(self, tower: VisionTower, vision: VisionInfo, adapters: AdapterPool, limits: Limits) -> None:
        self.outputs: dict[bytes, Tensor] = {}  # by key: [tokens, tower.width]
        self._tower, self._vision, self._adapters, self._kernels = tower, vision, adapters, tower.kernels
        self._per_token = vision.merge_size**2
        self._most_tokens = max(vision.max_tokens, limits.max_num_batched_tokens // self._per_token)  # in a pass
        self._table_width = limits.pages_for(vision.max_tokens * self._per_token)

    def run(self, plan: StepPlan) -> None:
        for key in plan.evicted_images:
            del self.outputs[key]
        for images in self._passes(plan.images):
            outputs = self._tower(self._patches([each.pixels for each in images], images[0].slot))
            for each, own in zip(images, outputs.split([self._count(each.pixels) for each in images]), strict=True):
                self.outputs[each.key] = own.clone()  # which its neighbours do not keep alive

    def run_largest(self) -> None:
        """Runs one layer of the largest pass, to measure its memory and to compile its kernels."""
        tower, vision = self._tower, self._vision
        rows = math.isqrt(vision.max_tokens)  # a single row could be longer than a table of positions
        height, width = rows * vision.side, vision.max_tokens // rows * vision.side
        blank = Pixels(data=bytes(height * width * 3), height=height, width=width, mean=(0, 0, 0), std=(1, 1, 1))
        with tower.one_layer():
            tower(self._patches([blank] * (self._most_tokens // vision.max_tokens), None))

    def _count(self, pixels: Pixels) -> int:
        rows, columns = self._vision.grid(pixels)
        return rows * columns

    def _passes(self, images: list[ImageEncoding]) -> Iterator[list[ImageEncoding]]:
        by_adapter: defaultdict[int | None, list[ImageEncoding]] = defaultdict(list)
        for each in images:
            by_adapter[self._adapters.slot_of(each.slot)].append(each)
        for own in by_adapter.values():
            batch, tokens = list[ImageEncoding](), 0
            for each in own:
                if (tokens := tokens + self._count(each.pixels)) > self._most_tokens:
                    yield batch
                    batch, tokens = [], self._count(each.pixels)
                batch.append(each)
            yield batch

    def _patches(self, images: list[Pixels], slot: int | None) -> Patches:
        places = [self._places(pixels) for pixels in images]
        grids = [np.broadcast_to(own[-1] + 1, own.shape) for own in places]
        batch = self._batch([len(own) for own in places])
        for_patches, for_tokens = (
            batch._replace(adapters=self._adapters.for_all_rows(slot, len(batch.rows.slot) // rows))
            for rows in (1, self._per_token)
        )
        pixels = torch.cat([self._normalize(own) for own in images])
        return Patches(pixels, np.concatenate(places), np.concatenate(grids), for_patches, for_tokens)

    def _places(self, pixels: Pixels) -> NDArray[np.int32]:
        merge = self._vision.merge_size
        row, column, down, across = np.indices((*self._vision.grid(pixels), merge, merge), np.int32).reshape(4, -1)
        return np.stack([row * merge + down, column * merge + across], axis=1)

    def _normalize(self, pixels: Pixels) -> Tensor:
        """Cuts an image into patches, in the order of `_places`."""
        vision, device = self._vision, self._kernels.device
        (rows, columns), merge, size = vision.grid(pixels), vision.merge_size, vision.patch_size
        frames = np.frombuffer(pixels.data, np.uint8).reshape(-1, pixels.height, pixels.width, 3)
        frames = frames[:, : rows * merge * size, : columns * merge * size]
        squares = frames.reshape(-1, rows, merge, size, columns, merge, size, 3).transpose(1, 4, 2, 5, 0, 3, 6, 7)
        mean, std = to_device(np.array([pixels.mean, pixels.std], np.float32), device)
        x: Tensor = ((to_device(squares, device) - mean) / std).to(self._kernels.dtype)
        return x.expand(*x.shape[:4], vision.frames, -1, -1, -1).reshape(rows * columns * merge**2, -1)

    def _batch(self, lengths: list[int]) -> Batch:
        """Each image has a slot and pages of its own, in a cache that is dropped after the pass."""
        kernels, total, count, num_fields = self._kernels, sum(lengths), len(lengths), len(Rows._fields)
        starts, own = list(accumulate(lengths, initial=0)), np.repeat(np.arange(count), lengths)
        staged = np.zeros((num_fields + len(Entries._fields), -(-total // 16) * 16), np.int32)  # with aligned rows
        rows: Any = Rows(*staged[:num_fields, :total])  # of arrays
        entries: Any = Entries(*staged[num_fields:, :count])
        rows.slot[:], rows.entry[:], rows.position[:] = own, own, np.arange(total)
        rows.cell[:] = rows.place[:] = np.arange(total) - np.array(starts)[own]
        entries.size[0], entries.slot[:], entries.first_row[:], entries.num_known[:] = (
            count,
            range(count),
            starts[:-1],
            lengths,
        )

        fields = to_device(staged, kernels.device)
        rows, entries = Rows(*fields[:num_fields, :total]), Entries(*fields[num_fields:, :count])
        first_pages = list(accumulate((-(-length // kernels.page_size) for length in lengths), initial=0))
        table = np.add.outer(first_pages[:-1], range(self._table_width)).astype(np.int32)
        pages = kernels.allocate_cache(1, first_pages[-1], self._tower.cache.shape, kernels.dtype)
        cache = pages.layer(0, to_device(table, kernels.device))._replace(lengths=entries.num_known)
        rows = rows._replace(ancestors=rows.ancestors[:, None])
        return Batch(rows, entries, {self._tower.cache: cache}, True, False, has_singles=min(lengths) == 1)
