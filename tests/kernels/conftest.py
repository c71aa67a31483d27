import sys

import pytest
import torch

from headlong.kernels.cpu import CpuKernels, usable_isas
from headlong.kernels.reference import ReferenceKernels

ON_GPU = torch.cuda.is_available()

# Triton is built for Linux alone, and its interpreter has no bfloat16 arithmetic.
TRITON_TYPES = ["float32", "float16", *["bfloat16"] * ON_GPU] if sys.platform == "linux" else []


def make_kernels(name):
    if name in usable_isas():
        return CpuKernels(threads=2, isa=name)
    from headlong.kernels.cuda import CudaKernels

    return CudaKernels(getattr(torch, name.removeprefix("triton-")), "cuda" if ON_GPU else "cpu")


@pytest.fixture(params=[*usable_isas(), *(f"triton-{name}" for name in TRITON_TYPES)])
def kernels(request):
    torch.manual_seed(0)
    return make_kernels(request.param)


@pytest.fixture(params=[*usable_isas(), *(f"triton-{name}" for name in TRITON_TYPES[:1])])
def decoding_kernels(request):
    """For the ops that never see the activations' type."""
    torch.manual_seed(0)
    return make_kernels(request.param)


@pytest.fixture(params=usable_isas())
def cpu_kernels(request):
    torch.manual_seed(0)
    return make_kernels(request.param)


@pytest.fixture
def reference(kernels):
    return ReferenceKernels(kernels.page_size, kernels.dtype)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "triton" in item.name and item.path.parent.name == "kernels":
            item.add_marker(pytest.mark.triton)
            # The interpreter computes masked lanes in NumPy, which warns of their infinities.
            item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning"))
