"""Copies of cache pages in host memory."""

import torch
from torch import Tensor

from headlong.kernels.data import KVCache
from headlong.types.steps import Transfer

_CHUNK_BYTES = 1 << 28  # PyTorch rounds pinned memory up to a power of two, so it is taken in such pieces


class HostPages:
    """On a GPU a page leaves on a stream of its own, from a copy, so the step that reuses it need not wait."""

    def __init__(self, cache: KVCache, num_places: int) -> None:
        self._pairs = [(own, _allocate_like(own[:, 0], num_places)) for own in cache]
        self._outward = torch.cuda.Stream() if cache.keys.is_cuda else None

    def transfer(self, transfers: list[Transfer]) -> None:
        for transfer in transfers:
            for own, places in self._pairs:
                (self._save if transfer.to_host else self._load)(own[:, transfer.page], places[transfer.place])

    def _save(self, page: Tensor, place: Tensor) -> None:
        if not self._outward:
            place.copy_(page)
            return
        copy = page.clone(memory_format=torch.contiguous_format)
        copy.record_stream(self._outward)
        self._outward.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._outward):
            place.copy_(copy, non_blocking=True)

    def _load(self, page: Tensor, place: Tensor) -> None:
        if self._outward:
            torch.cuda.current_stream().wait_stream(self._outward)
        page.copy_(place, non_blocking=True)


def _allocate_like(page: Tensor, count: int) -> list[Tensor]:
    step = max(1, _CHUNK_BYTES // page.nbytes)
    sizes = [min(step, count - start) for start in range(0, count, step)]
    return [own for size in sizes for own in torch.empty(size, *page.shape, dtype=page.dtype, pin_memory=page.is_cuda)]
