"""The paged KV cache (PagedAttention) on a rank: one pool of pages, and offloading them to host memory and to disk."""

import functools
import itertools
from pathlib import Path

import torch
from torch import Tensor

from headlong.kernels.data import LayerState, PageCopies, Rows
from headlong.kernels.interface import Kernels
from headlong.runner.cache_layout import PageLayout
from headlong.runner.page_files import PageFiles
from headlong.runner.state import DeviceState
from headlong.types.limits import Limits
from headlong.types.steps import DiskContents, StepPlan, Transfer

_CHUNK_BYTES = 1 << 28  # PyTorch rounds pinned memory up to a power of two, so it is allocated in such chunks
_STAGING_BYTES = 1 << 27  # taken from the slack that sizing leaves beside the KV cache


class PagedCache:
    def __init__(self, layout: PageLayout, kernels: Kernels, state: DeviceState, limits: Limits) -> None:
        self._kernels, self._state, self._layout = kernels, state, layout
        self._files: PageFiles | None = None
        self.pages = kernels.allocate(limits.num_pages, layout.page_bytes, torch.uint8)
        self.layers = {}
        self._movable = []  # the caches that hold drafts, with their page tables
        for run in layout.runs:
            cache, table = run.view(self.pages.view(layout.dtype)), state.page_tables[run.table]
            follows_tokens = limits.tables[run.table].follows_tokens
            lengths = None if follows_tokens else state.source_lengths
            for index, spec in enumerate(run.specs):
                self.layers[spec] = cache.layer(index, table, spec.kind.window)._replace(lengths=lengths)
            self._movable += [(cache, table)] * follows_tokens
        self.states = {}
        if (kind := limits.recurrent) and layout.state_offsets:
            pool = self.pages.view(torch.float32)
            tables, log = (state.page_tables[-1], state.checkpoint_table), kind.state_pages * pool.shape[1]
            for own, (offset, logged) in layout.state_offsets.items():
                self.states[own] = LayerState(
                    pool, *tables, offset, log + logged, layout.entry_size, state.folds, state.previous
                )
        self._host_pages = _allocate_host_pages(self.pages[0], limits.num_host_pages)
        self._ring = _StagingRing(self.pages[0]) if self._host_pages and self.pages.is_cuda else None

    def open_files(self, folder: Path, max_bytes: int, identity: str) -> DiskContents:
        self._files = PageFiles(folder, max_bytes, f"{identity} {self._layout.describe()}", self._layout.page_bytes)
        return DiskContents(self._files.file_bytes, self._files.names())

    def transfer(self, transfers: list[Transfer], *, waits: bool = False) -> list[int]:
        """Returns the pages that were not found on disk. No transfer reads a page that another loads from there."""
        files, loads = self._files, {}
        for transfer in transfers:
            page = self.pages[transfer.page]
            if isinstance(transfer.place, int):
                self._transfer_with_host(page, self._host_pages[transfer.place], saves=transfer.saves)
                continue
            assert files is not None
            if transfer.saves:
                files.save(transfer.place, functools.partial(page.to, "cpu", copy=True))
            else:
                loads[transfer.page] = files.load(transfer.place)
        for number, load in loads.items():
            if (stored := load.result()) is not None:
                self.pages[number].copy_(stored)
        if files and waits:
            files.flush()
        return [number for number, load in loads.items() if load.result() is None]

    def prepare(self, plan: StepPlan) -> None:
        """Transfers and copies pages, after a plan's writes and before its forward pass."""
        if plan.transfers:
            self.transfer(plan.transfers)
        if count := len(plan.page_copies):
            size, source, target = self._state.copies
            self._kernels.copy_pages(self.pages, PageCopies(size, source[:count], target[:count]))

    def plan_folds(self, rows: Rows) -> None:
        """Once in each forward pass, after its rows are gathered."""
        if self.states:
            state = self._state
            self._kernels.plan_folds(state.slots, state.entries, rows, state.folds, state.previous)

    def compact(self) -> None:
        """After a commit, moves the entries of accepted draft nodes into line."""
        for cache, table in self._movable:
            self._kernels.move_cells(cache, table, self._state.entries, self._state.moves)
        if first := next(iter(self.states.values()), None):
            self._kernels.move_log(first, self._state.entries, self._state.moves)

    def _transfer_with_host(self, page: Tensor, host_page: Tensor, *, saves: bool) -> None:
        if self._ring:
            (self._ring.save if saves else self._ring.load)(page, host_page)
        elif saves:
            host_page.copy_(page)
        else:
            page.copy_(host_page)


class _StagingRing:
    """Offloads GPU pages on a side stream through a ring of staging buffers, so a step can reuse a page at once."""

    def __init__(self, like: Tensor) -> None:
        copies = like.new_empty(max(1, min(_STAGING_BYTES // like.nbytes, 64)), *like.shape)
        self._ring = itertools.cycle([(copy, torch.cuda.Event()) for copy in copies])
        self._stream = torch.cuda.Stream()

    def save(self, page: Tensor, host_page: Tensor) -> None:
        (copy, gone), main = next(self._ring), torch.cuda.current_stream()
        main.wait_event(gone)
        copy.copy_(page)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            host_page.copy_(copy, non_blocking=True)
            gone.record()

    def load(self, page: Tensor, host_page: Tensor) -> None:
        torch.cuda.current_stream().wait_stream(self._stream)
        page.copy_(host_page, non_blocking=True)


def _allocate_host_pages(page: Tensor, count: int) -> list[Tensor]:
    step = max(1, _CHUNK_BYTES // page.nbytes)
    sizes = [min(step, count - start) for start in range(0, count, step)]
    return [own for size in sizes for own in torch.empty(size, *page.shape, dtype=page.dtype, pin_memory=page.is_cuda)]
