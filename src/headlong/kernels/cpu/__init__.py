"""The CPU back end: native kernels on packed weights, recorded once and replayed without Python."""

from headlong.kernels.cpu.ops import CpuKernels, ShardBarrier, usable_isas
from headlong.kernels.cpu.recording import Recording

__all__ = ["CpuKernels", "Recording", "ShardBarrier", "usable_isas"]
