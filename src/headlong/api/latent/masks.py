"""Converts an attention mask to the kernels' form: a window, a run of visible indices, and a bit for each later one."""

from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headlong.kernels.cpu import CpuKernels
from headlong.kernels.data import Batch, LayerCache, Rows
from headlong.types.errors import RequestError

Integers: TypeAlias = NDArray[np.int64]


class Visibility(NamedTuple):
    """Which tokens one sequence's new tokens attend to."""

    visible: Integers
    ancestors: dict[int, NDArray[np.uint8]]  # of the rows that have any
    windows: Integers  # 0 for a row that sees index 0
    places: Integers  # where each window would end if the row's mask had no gaps
    positions: Integers  # used if the caller gives none
    num_pairs: int  # (query, key) pairs
    num_seen: int  # KV cache entries that any row attends to


class WindowingKernels(CpuKernels):
    """Only a window can hide a row's first indices, and the op takes one window, so it runs once for each."""

    windows: list[int]  # of this call's rows

    def attention(self, queries: Tensor, cache: LayerCache, batch: Batch, scale: float, **others: Any) -> Tensor:
        parts, own = [], slice(0)
        for window, run in groupby(self.windows):
            own = slice(own.stop, own.stop + len(list(run)))
            part = batch._replace(rows=Rows(*(column[own] for column in batch.rows)))
            latent = others["latent_queries"][own]
            parts.append(
                super().attention(queries[own], cache._replace(window=window), part, scale, latent_queries=latent)
            )
        return torch.cat(parts) if len(parts) > 1 else parts[0]


def causal_visibility(cached: int, new: int) -> Visibility:
    indices = np.arange(cached, cached + new)
    return Visibility(indices + 1, {}, np.zeros_like(indices), indices, indices, int(indices.sum()) + new, cached + new)


def masked_visibility(field: str, mask: object, cached: int, new: int) -> Visibility:
    sees = _read_mask(field, mask, cached, new)
    counts, first = sees.sum(1), sees.argmax(1)
    if not counts.all():
        raise RequestError(field, f"lets new token {counts.argmin()} see nothing")
    gaps = ~sees & (np.arange(cached + new) > first[:, None])
    visible = np.where(gaps.any(1), gaps.argmax(1), cached + new)
    ancestors = {
        int(row): np.packbits(sees[row, visible[row] :], bitorder="little")
        for row in np.flatnonzero(counts > visible - first)
    }
    positions = np.full(new, cached)
    for row in range(new):
        if len(earlier := np.flatnonzero(sees[row, cached : cached + row])):
            positions[row] = positions[earlier[-1]] + 1
    windows, places = counts * (first > 0), first + counts - 1
    return Visibility(visible, ancestors, windows, places, positions, int(counts.sum()), int(sees.any(0).sum()))


def _read_mask(field: str, mask: object, cached: int, new: int) -> NDArray[np.bool_]:
    """[new, cached + new]"""
    total = cached + new
    if not isinstance(mask, Tensor) or not mask.is_cpu or mask.layout != torch.strided:
        raise RequestError(field, "must be None or a dense tensor on the CPU")
    if mask.ndim != 2 or mask.shape[1] < total or len(mask) not in (new, mask.shape[1]):
        raise RequestError(
            field, f"must have the shape [{new}, n] or [n, n] with n at least {total}, not {list(mask.shape)}"
        )
    rows = mask.detach() if len(mask) == new else mask.detach()[cached:total]
    if rows.is_floating_point():
        hidden = rows <= torch.finfo(rows.dtype).min
        if len(others := rows[~hidden & (rows != 0)]):
            raise RequestError(
                field, f"holds {others[0].item():g}; an additive mask may hold only 0, -inf and its type's minimum"
            )
        rows = ~hidden
    elif rows.dtype != torch.bool:
        raise RequestError(field, f"must be boolean or floating-point, not {rows.dtype}")
    if rows[:, total:].any():
        raise RequestError(field, f"lets a token see beyond the sequence's {total} tokens")
    return rows[:, :total].numpy()
