"""The ops on a GPU. Grids depend only on shapes, and kernels read live counts from memory, so graphs can hold them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.cuda import attention, ranking, rowwise, sampling, slots
from headlong.kernels.data import Matrix
from headlong.kernels.interface import Kernels


class CudaKernels(Kernels):
    page_size = 64

    def __init__(self, dtype: torch.dtype, device: str = "cuda") -> None:
        self.dtype = dtype
        self.device = torch.device(device)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return F.embedding(tokens, table.data)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, float32: bool = False) -> Tensor:
        if not float32 or x.dtype is torch.float32:
            return F.linear(x, weight.data, bias)
        out = torch.mm(x, weight.data.T, out_dtype=torch.float32)
        return out if bias is None else out.add_(bias)

    rms_norm = staticmethod(rowwise.rms_norm)
    gated_silu = staticmethod(rowwise.gated_silu)
    rotate_and_cache = staticmethod(rowwise.rotate_and_cache)
    scatter_rows = staticmethod(rowwise.scatter_rows)
    attention = staticmethod(attention.attention)
    gather = staticmethod(slots.gather)
    commit = staticmethod(slots.commit)
    move_cells = staticmethod(slots.move_cells)
    sample = staticmethod(sampling.sample)
    top_logprobs = staticmethod(ranking.top_logprobs)
