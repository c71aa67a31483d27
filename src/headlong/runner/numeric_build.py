"""The numeric build: all that decides a result's bits, other than the model, the options and the request."""

import hashlib
import platform
import sys
from pathlib import Path

import torch

import headlong.kernels.cpu._native as _native
from headlong.kernels.cpu import CpuKernels
from headlong.models.base import Model


def describe_build(model: Model) -> str:
    """Our code counts by its content, as a version number would not tell two checkouts apart."""
    kernels, code = model.kernels, hashlib.sha256()
    for path in [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(_native.__file__)]:
        code.update(hashlib.sha256(path.read_bytes()).digest())
    parts = [code.hexdigest(), torch.__version__, torch.backends.cpu.get_cpu_capability(), *platform.libc_ver()]
    if isinstance(host := kernels.expert_kernels, CpuKernels):
        parts.append(host.isa)
    if kernels.device.type == "cuda":
        parts += [torch.cuda.get_device_name(kernels.device), sys.modules["triton"].__version__]
    if model.config.is_traced:
        parts.append(sys.modules["transformers"].__version__)
    return " ".join(parts)
