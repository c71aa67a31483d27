"""The ops on a GPU. Grids depend only on shapes, and kernels read live counts from memory, so graphs can hold them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.cuda import adapters, attention, filters, ranking, rowwise, rules, sampling, slots
from headlong.kernels.data import Matrix
from headlong.kernels.interface import Kernels


class CudaKernels(Kernels):
    page_size = 64
    uses_promises = True

    def __init__(self, dtype: torch.dtype, device: str = "cuda") -> None:
        self.dtype = dtype
        self.device = torch.device(device)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
        if out is None:
            return F.linear(x, weight.data, bias)
        if x.dtype is out.dtype:
            torch.mm(x, weight.data.T, out=out)
        else:
            torch.mm(x, weight.data.T, out_dtype=out.dtype, out=out)
        return out if bias is None else out.add_(bias)

    embed = staticmethod(rowwise.embed)
    adapt = staticmethod(adapters.adapt)
    rms_norm = staticmethod(rowwise.rms_norm)
    gated_silu = staticmethod(rowwise.gated_silu)
    rotate_and_cache = staticmethod(rowwise.rotate_and_cache)
    scatter_rows = staticmethod(rowwise.scatter_rows)
    attention = staticmethod(attention.attention)
    gather = staticmethod(slots.gather)
    commit = staticmethod(slots.commit)
    move_cells = staticmethod(slots.move_cells)
    apply_rules = staticmethod(rules.apply_rules)
    find_bands = staticmethod(filters.find_bands)
    expose_scores = staticmethod(filters.expose_scores)
    sample = staticmethod(sampling.sample)
    list_candidates = staticmethod(ranking.list_candidates)
    top_logprobs = staticmethod(ranking.top_logprobs)
