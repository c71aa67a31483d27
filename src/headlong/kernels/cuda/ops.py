"""The GPU's ops. Grids depend only on shapes and live counts are read from memory, so they suit CUDA graphs."""

import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import torch

from headlong.kernels.cuda.weights.storage import CudaWeightStorage
from headlong.kernels.data import GPU_PAGE
from headlong.kernels.interface import Kernels, T
from headlong.kernels.ops import register

P = ParamSpec("P")


class CudaKernels(CudaWeightStorage, Kernels):
    page_size = GPU_PAGE
    uses_hints = True

    def __init__(self, dtype: torch.dtype, device: str = "cuda", *, batch_invariant: bool = False) -> None:
        """If `batch_invariant`, no row's result depends on the other rows, or on being a draft node."""
        self.dtype, self.device, self.batch_invariant = dtype, torch.device(device), batch_invariant
        self._side = torch.cuda.Stream() if self.device.type == "cuda" else None

    def start(self, work: Callable[[], T]) -> Callable[[], T]:
        """The side stream first waits for the main one each time, so memory that either has freed is safe to reuse."""
        if (side := self._side) is None:
            return super().start(work)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = work()

        def join() -> T:
            torch.cuda.current_stream().wait_stream(side)
            return result

        return join


def implements(
    op: Callable[Concatenate[Kernels, P], T],
) -> Callable[[Callable[P, T] | Callable[Concatenate[CudaKernels, P], T]], None]:
    """Registers an op's launcher. It has the op's parameters, after `kernels` if it needs the back end."""

    def decorate(launcher: Callable[..., T]) -> None:
        is_method = "kernels" in inspect.signature(launcher).parameters
        register(CudaKernels, op.__name__, launcher if is_method else staticmethod(launcher))

    return decorate
