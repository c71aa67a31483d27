"""Copies of cache pages in host memory."""

import itertools

import torch
from torch import Tensor

from headlong.kernels.data import KVCache
from headlong.types.steps import Transfer

_CHUNK_BYTES = 1 << 28  # PyTorch rounds pinned memory up to a power of two, so it is taken in such pieces
_STAGING_BYTES = 1 << 26  # for keys, and for values; they come out of the slack that the cache leaves


class HostPages:
    def __init__(self, cache: KVCache, num_places: int) -> None:
        self._pairs = [(own, _allocate_like(own[:, 0], num_places)) for own in cache]
        self._doors = [_Door(own[:, 0]) for own in cache] if num_places and cache.keys.is_cuda else None

    def transfer(self, transfers: list[Transfer]) -> None:
        for transfer, (index, (own, places)) in itertools.product(transfers, enumerate(self._pairs)):
            page, place, door = own[:, transfer.page], places[transfer.place], self._doors and self._doors[index]
            if door:
                (door.save if transfer.to_host else door.load)(page, place)
            elif transfer.to_host:
                place.copy_(page)
            else:
                page.copy_(place)


class _Door:
    """A page leaves a GPU on a stream of its own, from a ring of copies, so the step that reuses it need not wait."""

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
