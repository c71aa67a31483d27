"""Appending a step's samples to the slots, which every shard does for its own."""

from headlong.execution.state import DeviceState
from headlong.kernels.data import KVCache, Samples
from headlong.kernels.interface import Kernels


def commit(kernels: Kernels, state: DeviceState, cache: KVCache, samples: Samples, has_drafts: bool) -> None:
    kernels.commit(state.slots, state.entries, samples, state.moves)
    for page_table in state.page_tables if has_drafts else ():
        kernels.move_cells(cache, page_table, state.entries, state.moves)
