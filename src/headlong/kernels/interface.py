"""What models and the runner ask of a back end: the ops, memory, and a few steps that are built from ops."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from headlong.kernels.data import CacheShape, ExpertAdapters, ExpertMLPs, KVCache, Routes
from headlong.kernels.ops.attention import AttentionOps
from headlong.kernels.ops.draft_expansion import ExpansionOps
from headlong.kernels.ops.model import ModelOps
from headlong.kernels.ops.recurrent import RecurrentOps
from headlong.kernels.ops.sampling import SamplingOps
from headlong.kernels.ops.slots import SlotOps
from headlong.kernels.weights import Matrix, WeightStorage

T = TypeVar("T")


class Kernels(WeightStorage, ModelOps, AttentionOps, RecurrentOps, SamplingOps, SlotOps, ExpansionOps):
    uses_hints = False  # whether the hints of a `Batch` speed it up; if not, one recording serves all steps

    def allocate_cache(self, layers: int, pages: int, shape: CacheShape, dtype: torch.dtype) -> KVCache:
        """The KV cache starts uninitialized, so no op may let an unwritten entry reach a result."""
        start = layers, pages, shape.heads, self.page_size
        return KVCache(*(torch.empty(*start, dim, dtype=dtype, device=self.device) for dim in shape[1:]))

    def allocate(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Zeros that outlive a step, by default of the activations' type. `linear` can write to them."""
        return torch.zeros(rows, width, dtype=dtype or self.dtype, device=self.device)

    def scratch(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A temporary within one step, valid while it is referenced. It is float32, or of the activations' type."""
        return torch.empty(rows, width, dtype=dtype, device=self.device)

    def call(self, work: Callable[..., object], *tensors: Tensor) -> None:
        """Runs PyTorch code in order with the ops, also on replay, on the live rows of these tensors."""
        work(*tensors)

    @property
    def expert_kernels(self) -> "Kernels":
        """The back end that holds the routed MoE experts: this one, or the CPU's if they are offloaded."""
        return self

    def widen(self, x: Tensor) -> Tensor:
        """Converts to float32, for a residual stream that would overflow. `normalize` converts back."""
        return x if x.dtype is torch.float32 else x.float()

    def linear_wide(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        """`linear` with a float32 result."""
        if self.dtype is torch.float32:
            return self.linear(x, weight, bias)
        return self.linear(x, weight, bias, out=self.scratch(len(x), weight.out_features))

    def start(self, work: Callable[[], T]) -> Callable[[], T]:
        """Starts `work`, which may overlap with the ops that follow. Calling the result joins it."""
        result = work()
        return lambda: result

    def router_logits(self, x: Tensor, weight: Matrix) -> Tensor:
        """`linear_wide`, for a weight with few outputs."""
        return self.linear_wide(x, weight, None)

    def apply_experts(
        self,
        x: Tensor,
        routes: Routes,
        mlps: ExpertMLPs,
        shared: Callable[[], Tensor | None],
        adapters: ExpertAdapters | None = None,
    ) -> Tensor:
        """`run_experts`, then `mix_experts`. `shared` runs any shared experts, and may overlap with the routed ones."""
        return self.mix_experts(self.run_experts(x, routes, mlps, adapters), routes, shared())
