"""The ops on a GPU. Grids depend only on shapes, and kernels read live counts from memory, so graphs can hold them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.cuda import (
    adapters,
    attention,
    caching,
    experts,
    filters,
    ranking,
    rowwise,
    rules,
    sampling,
    slots,
)
from headlong.kernels.data import GPU_PAGE, Matrix, Norm, Router, Routes, Rows
from headlong.kernels.interface import Kernels, T

_FEW_ROWS = 16


class CudaKernels(Kernels):
    page_size = GPU_PAGE
    uses_promises = True

    def __init__(self, dtype: torch.dtype, device: str = "cuda") -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self._side = torch.cuda.Stream() if self.device.type == "cuda" else None

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
        if out is None:
            return F.linear(x, weight.data, bias)
        if x.dtype is out.dtype or x.is_cpu:  # where PyTorch cannot widen a product
            torch.mm(x.float(), weight.data.T.float(), out=out)
        else:
            torch.mm(x, weight.data.T, out_dtype=out.dtype, out=out)
        return out if bias is None else out.add_(bias)

    def linear_heads(self, x: Tensor, stack: Matrix) -> Tensor:
        out = x.new_empty(*x.shape[:2], stack.out_features)
        torch.bmm(x.transpose(0, 1), stack.data.mT, out=out.transpose(0, 1))
        return out.flatten(1)

    def normalize(self, stream: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return rowwise.normalize(stream, update, norm, self.dtype)

    def route(self, x: Tensor, router: Router, rows: Rows) -> Routes:
        logits = experts.score(x, router.weight) if len(x) <= _FEW_ROWS else self.linear_wide(x, router.weight, None)
        return experts.choose(logits, router, rows)

    def apply_experts(
        self, x: Tensor, routes: Routes, gate_up: Matrix, down: Matrix, shared: Callable[[], Tensor | None]
    ) -> Tensor:
        # The shared experts start only now: a small kernel takes several times as long beside one that reads flat out.
        listing, join = experts.list_pairs(routes, len(down.data)), self.start(shared)
        return experts.mix_experts(experts.run_listed(x, listing, gate_up, down), routes, join())

    def start(self, work: Callable[[], T]) -> Callable[[], T]:
        """The side stream starts behind the main one each time, so memory that either has freed is safe to reuse."""
        if (side := self._side) is None:
            return super().start(work)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = work()

        def join() -> T:
            torch.cuda.current_stream().wait_stream(side)
            return result

        return join

    embed = staticmethod(rowwise.embed)
    adapt = staticmethod(adapters.adapt)
    activate = staticmethod(rowwise.activate)
    soft_cap = staticmethod(rowwise.soft_cap)
    rotate_and_cache = staticmethod(caching.rotate_and_cache)
    rotate_and_cache_latent = staticmethod(caching.rotate_and_cache_latent)
    run_experts = staticmethod(experts.run_experts)
    mix_experts = staticmethod(experts.mix_experts)
    scatter_rows = staticmethod(rowwise.scatter_rows)
    attention = staticmethod(attention.attention)
    gather = staticmethod(slots.gather)
    commit = staticmethod(slots.commit)
    move_cells = staticmethod(slots.move_cells)
    copy_pages = staticmethod(slots.copy_pages)
    apply_rules = staticmethod(rules.apply_rules)
    find_bands = staticmethod(filters.find_bands)
    expose_scores = staticmethod(filters.expose_scores)
    sample = staticmethod(sampling.sample)
    add_noise = staticmethod(sampling.add_noise)
    list_candidates = staticmethod(ranking.list_candidates)
    top_logprobs = staticmethod(ranking.top_logprobs)
