"""The adapters on the device, and the grouping of each step's rows by adapter."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headlong.execution.arena import Arena, ints
from headlong.execution.transfers import to_device, upload
from headlong.kernels.data import PANEL, Adapters
from headlong.kernels.interface import Kernels
from headlong.layers.adapters import Rescaler, cut_adapter, packed_size, whole_panels
from headlong.layers.weights import Projection
from headlong.parallel.team import Team
from headlong.types.adapters import Adapter
from headlong.types.steps import Limits, StepPlan


class _Tables(NamedTuple):
    table: Tensor
    num_tiles: Tensor
    tile_adapter: Tensor
    tile_rows: Tensor


class AdapterPool:
    def __init__(self, kernels: Kernels, team: Team, projections: Sequence[Projection], limits: Limits) -> None:
        places, rank = limits.max_loras, whole_panels(limits.max_lora_rank)
        tiles = max(limits.max_num_batched_tokens, limits.max_source_len) // PANEL + places
        weights = kernels.allocate(places, packed_size(projections, rank))
        self._arena = Arena(
            kernels.device, _Tables(ints(places, 3 * len(projections)), ints(1), ints(tiles), ints(tiles, PANEL))
        )
        self.tensors = Adapters(weights, **self._arena.groups[0]._asdict(), max_rank=rank)
        self._projections = projections
        self._rescaler = Rescaler(kernels, team)
        self._place_of: dict[int, int] = {}  # by slot, for those that were last given an adapter

    def admit(self, plan: StepPlan) -> None:
        for place, adapter in plan.adapter_loads:
            self._load(place, adapter)
        for admission in plan.admissions:
            self._place_of.pop(admission.slot, None)
            if admission.adapter >= 0:
                self._place_of[admission.slot] = admission.adapter
        self._arena.flush()

    def arrange(self, runs: Iterable[tuple[int, int]]) -> bool:
        """Takes the slot and the length of each run of a pass's rows. Returns whether any has an adapter."""
        if not self._place_of:
            return False
        rows_of: defaultdict[int, list[int]] = defaultdict(list)
        row = 0
        for slot, count in runs:
            if slot in self._place_of:
                rows_of[self._place_of[slot]].extend(range(row, row + count))
            row += count
        if rows_of:
            self._stage_tiles(rows_of)
        self._arena.flush()
        return bool(rows_of)

    def _load(self, place: int, adapter: Adapter) -> None:
        weights = self.tensors.weights[place]
        adapter = cut_adapter(adapter, self._projections, weights.dtype)
        upload(weights.view(torch.uint8)[: len(adapter.weights)], np.frombuffer(adapter.weights, np.uint8))
        self._arena.write(self.tensors.table, list(chain.from_iterable(adapter.table)), place)
        for target, values in adapter.magnitudes.items():
            offset, rank, _ = adapter.table[target]
            magnitude = to_device(np.frombuffer(values, np.float32), weights.device)
            self._rescaler.fill(self._projections[target], weights[offset:], rank, magnitude)

    def _stage_tiles(self, rows_of: dict[int, list[int]]) -> None:
        places: list[int] = []
        cells: list[int] = []
        for place, rows in rows_of.items():
            places += [place] * (whole_panels(len(rows)) // PANEL)
            cells += rows + [-1] * (-len(rows) % PANEL)
        self._arena.write(self.tensors.num_tiles, [len(places)])
        self._arena.write(self.tensors.tile_adapter, places)
        self._arena.write(self.tensors.tile_rows, cells)
