"""Multi-LoRA: the adapter slots on the device, and the grouping of a step's rows by adapter."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from headlong.kernels.data import PANEL, Adapters, whole_panels
from headlong.layers.adapters import DoraGains, cut_adapter, packed_size
from headlong.models.base import Model
from headlong.runner.adapter_experts import ExpertAdapterPool
from headlong.runner.adapter_tables import AdapterTablePool, RowsByAdapter
from headlong.runner.arena import Arena, ints
from headlong.runner.transfers import to_device, upload
from headlong.types.adapters import Adapter
from headlong.types.limits import Limits
from headlong.types.steps import StepPlan


class _TileTables(NamedTuple):
    table: Tensor
    num_tiles: Tensor
    tile_adapter: Tensor
    tile_rows: Tensor
    norm_slots: Tensor
    embedded: Tensor


class _RowIndices:
    """An int32 for each row on the device, or -1. It is uploaded only on a change, and most adapters cause none."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.fill_(-1)
        self._by_row: dict[int, int] = {}

    def set(self, by_row: dict[int, int]) -> None:
        if by_row != self._by_row:
            values = np.full(len(self._tensor), -1, np.int32)
            values[list(by_row)] = list(by_row.values())
            upload(self._tensor, values)
            self._by_row = by_row


class AdapterPool:
    """Here a `slot` is an adapter's, and a `seq_slot` a sequence's."""

    def __init__(self, model: Model, limits: Limits) -> None:
        kernels, projections = model.kernels, model.projections
        slots, rank = limits.max_loras, whole_panels(limits.max_lora_rank)
        rows = max(limits.max_num_batched_tokens, limits.max_source_len)
        tiles = rows // PANEL + slots
        weights = kernels.allocate(slots, packed_size(projections, rank))
        norms = kernels.allocate(slots, whole_panels(model.norms[-1].columns.stop if model.norms else 1), torch.float32)
        self._arena = Arena(
            kernels.device,
            _TileTables(
                ints(slots, 3 * len(projections)), ints(1), ints(tiles), ints(tiles, PANEL), ints(rows), ints(rows)
            ),
        )
        own: _TileTables = self._arena.groups[0]
        self.tensors = Adapters(weights, **own._asdict(), max_rank=rank, norms=norms)
        self.tables = AdapterTablePool(model, limits.extra_vocab_size)
        self._norms, self._norm_slots, self._embedded = norms, _RowIndices(own.norm_slots), _RowIndices(own.embedded)
        expert_slots = torch.empty(rows, dtype=torch.int32, device=kernels.device)
        self._experts = ExpertAdapterPool(model, limits, expert_slots) if model.experts else None
        self._expert_slots = _RowIndices(expert_slots)
        self._model = model
        self._dora = DoraGains(kernels, model.tp_group)
        self._slot_of: dict[int, int] = {}  # sequence slot -> adapter slot, if its last admission had an adapter
        self._loaded: dict[int, Adapter] = {}  # by adapter slot: this shard's part, less what is on the device
        self._with_norms: set[int] = set()  # the adapter slots whose adapters replace norms
        self._with_experts: set[int] = set()  # and those whose adapters change routers or routed experts

    def admit(self, plan: StepPlan) -> None:
        for slot, adapter in plan.adapter_loads:
            self.tables.load(slot, adapter.tables if adapter else None)
            self._load_experts(slot, adapter)
            if adapter:
                self._load_projections(slot, adapter)
                self._compute_gains_and_norms(slot)
            else:
                self._loaded.pop(slot, None)
        for admission in plan.admissions:
            self._slot_of.pop(admission.slot, None)
            if admission.adapter >= 0:
                self._slot_of[admission.slot] = admission.adapter
        self._arena.flush()

    def refresh(self) -> None:
        """Call it after the model's weights have changed."""
        self._dora = DoraGains(self._model.kernels, self._model.tp_group)
        for slot in self._loaded:
            self._compute_gains_and_norms(slot)

    def for_step(self, changes_experts: bool) -> Adapters:
        return (
            self.tensors._replace(experts=self._experts.tensors) if changes_experts and self._experts else self.tensors
        )

    def for_all_rows(self, seq_slot: int | None, count: int) -> Adapters | None:
        """For an eager pass of any size, whose rows all have the adapter of one sequence."""
        if seq_slot is None or (slot := self.slot_of(seq_slot)) is None:
            return None
        tiles, rows = whole_panels(count) // PANEL, np.arange(whole_panels(count))
        tables = {
            "num_tiles": [tiles],
            "tile_adapter": [slot] * tiles,
            "tile_rows": np.where(rows < count, rows, -1).reshape(tiles, PANEL),
            "norm_slots": np.full(count, slot if slot in self._with_norms else -1),
        }
        own: Any = {name: to_device(np.array(x, np.int32), self._model.kernels.device) for name, x in tables.items()}
        return self.tensors._replace(**own, embedded=None)

    def slot_of(self, seq_slot: int) -> int | None:
        return self._slot_of.get(seq_slot)

    def changes_experts(self, rows_of: RowsByAdapter) -> bool:
        return not self._with_experts.isdisjoint(rows_of)

    def first_soft_id(self, seq_slot: int) -> int:
        return self.tables.first_soft_id(self._slot_of.get(seq_slot))

    def group(self, runs: Iterable[tuple[int, int]]) -> RowsByAdapter:
        """Groups rows by adapter slot, given (sequence slot, row count) runs. Rows without an adapter are left out."""
        rows_of: defaultdict[int, list[int]] = defaultdict(list)
        row = 0
        for seq_slot, count in runs if self._slot_of else ():
            if seq_slot in self._slot_of and count:
                rows_of[self._slot_of[seq_slot]].extend(range(row, row + count))
            row += count
        return rows_of

    def arrange(self, rows_of: RowsByAdapter, embedded: RowsByAdapter) -> None:
        """Uploads the row tables for a pass with adapters. `embedded` rows get their embeddings from `tables`."""
        self._stage_tiles(rows_of)
        self._arena.flush()
        self._norm_slots.set({row: slot for slot in self._with_norms & rows_of.keys() for row in rows_of[slot]})
        self._expert_slots.set({row: slot for slot in self._with_experts & rows_of.keys() for row in rows_of[slot]})
        self._embedded.set({row: row for rows in embedded.values() for row in rows})

    def _load_experts(self, slot: int, adapter: Adapter | None) -> None:
        self._with_experts.discard(slot)
        if self._experts:
            self._experts.load(slot, adapter.experts if adapter else {})
        routers = [part.router for part in self._model.experts if part.router is not None]
        if adapter and (adapter.experts or any(adapter.table[router][1] for router in routers)):
            self._with_experts.add(slot)

    def _load_projections(self, slot: int, adapter: Adapter) -> None:
        weights = self.tensors.weights[slot]
        own = cut_adapter(adapter, self._model.projections, weights.dtype)
        upload(weights.view(torch.uint8)[: len(own.weights)], np.frombuffer(own.weights, np.uint8))
        self._arena.write(self.tensors.table, list(chain.from_iterable(own.table)), slot)
        self._loaded[slot] = replace(own, weights=b"", norms=adapter.norms, tables=None, experts={})

    def _compute_gains_and_norms(self, slot: int) -> None:
        """Computes what depends on the model's weights: DoRA's gains, and the norms.

        If an adapter replaces any norm, the model's are copied for the rest, so one index per row serves all.
        """
        weights, adapter = self.tensors.weights[slot], self._loaded[slot]
        for target, values in adapter.magnitudes.items():
            start, rank, _ = adapter.table[target]
            magnitude = to_device(np.frombuffer(values, np.float32), weights.device)
            self._dora.fill(self._model.projections[target], weights[start:], rank, magnitude)
        self._with_norms.discard(slot)
        if not (saved := adapter.norms):
            return
        self._with_norms.add(slot)
        for name, norm, offset, scale, columns in self._model.norms:
            own = self._norms[slot, columns]
            if name in saved:
                upload(own, np.frombuffer(saved[name], np.float32))
                own[: len(norm.weight)].add_(offset).mul_(scale)
            else:
                own.copy_(norm.weight if norm.bias is None else torch.cat([norm.weight, norm.bias]))

    def _stage_tiles(self, rows_of: RowsByAdapter) -> None:
        slots: list[int] = []
        tile_rows: list[int] = []
        for slot, rows in rows_of.items():
            slots += [slot] * (whole_panels(len(rows)) // PANEL)
            tile_rows += rows + [-1] * (-len(rows) % PANEL)
        self._arena.write(self.tensors.num_tiles, [len(slots)])
        self._arena.write(self.tensors.tile_adapter, slots)
        self._arena.write(self.tensors.tile_rows, tile_rows)
