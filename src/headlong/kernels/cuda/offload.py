"""MoE offloading: the routed experts stay in host memory and run on the CPU kernels, and the rest runs on the GPU.

The main stream copies the rows out, runs the experts in a host callback, and copies the result back. CUDA graphs
capture all three, so Python takes no part. The shared experts run meanwhile on the side stream.
"""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from headlong.kernels.cpu import CpuKernels, Recording
from headlong.kernels.cuda.ops import CudaKernels
from headlong.kernels.data import ExpertAdapters, ExpertMLPs, Routes


class _StagingBuffers:
    """Pinned staging buffers for the largest step. All layers use them, one after another."""

    def __init__(self, rows: int, hidden: int, top_k: int) -> None:
        self.x, self.out, weights = (
            torch.zeros(rows, width, dtype=torch.float32, pin_memory=True) for width in (hidden, hidden, top_k)
        )
        self.routes = Routes(torch.zeros(rows, top_k, dtype=torch.int32, pin_memory=True), weights)
        self.adapter_slots = torch.zeros(rows, dtype=torch.int32, pin_memory=True)


class OffloadingKernels(CudaKernels):
    def __init__(self, dtype: torch.dtype, host: CpuKernels, max_rows: int, *, batch_invariant: bool = False) -> None:
        super().__init__(dtype, batch_invariant=batch_invariant)
        self._host, self._max_rows = host, max_rows
        self._staging: dict[tuple[int, int], _StagingBuffers] = {}
        # By the addresses of the layer's weights and of any adapters' table, which is kept so that no other gets it.
        self._recordings: dict[tuple[int, int], tuple[Recording, ExpertAdapters | None]] = {}
        self._launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        self._launch.argtypes = [ctypes.c_void_p] * 3

    @property
    def expert_kernels(self) -> CpuKernels:
        return self._host

    def apply_experts(
        self,
        x: Tensor,
        routes: Routes,
        mlps: ExpertMLPs,
        shared: Callable[[], Tensor | None],
        adapters: ExpertAdapters | None = None,
    ) -> Tensor:
        rows, shape = len(x), (x.shape[1], routes.expert.shape[1])
        if shape not in self._staging:
            self._staging[shape] = _StagingBuffers(self._max_rows, *shape)
        staged, host = self._staging[shape], self._host
        if adapters:
            staged.adapter_slots[:rows].copy_(adapters.slots[:rows], non_blocking=True)
            adapters = adapters._replace(slots=staged.adapter_slots)
        if (key := (mlps.down.data.data_ptr(), adapters.table.data_ptr() if adapters else 0)) not in self._recordings:

            def work() -> None:
                outputs = host.run_experts(staged.x, staged.routes, mlps, adapters)
                host.launch("mix_experts", outputs=outputs, routes=staged.routes, shared=None, out=staged.out)

            self._recordings[key] = host.record(work), adapters
        for target, source in zip((staged.x, *staged.routes), (x.float(), *routes), strict=True):
            target[:rows].copy_(source, non_blocking=True)
        join, (recording, _) = self.start(shared), self._recordings[key]
        if status := self._launch(torch.cuda.current_stream().cuda_stream, *recording.host_callback(rows)):
            raise RuntimeError(f"cuLaunchHostFunc failed with status {status}")
        out = staged.out[:rows].to(self.device, non_blocking=True)
        return (out if (own := join()) is None else out.add_(own)).to(self.dtype)
