"""The CPU back end: native kernels on packed weights, recorded once and replayed without Python."""

from headlong.kernels.cpu.ops import CpuKernels, Meeting, usable_isas
from headlong.kernels.cpu.recording import Recording

__all__ = ["CpuKernels", "Meeting", "Recording", "usable_isas"]
