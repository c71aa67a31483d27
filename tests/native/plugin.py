"""The pytest plugin of `make test-native`: the checked copy of the native module takes the installed one's place."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder

import torch

NATIVE = "headlong.kernels.cpu._native"


def pytest_load_initial_conftests():
    assert NATIVE not in sys.modules, "the installed module is loaded already"
    spec = PathFinder.find_spec(NATIVE, [os.environ["HEADLONG_CHECKED"]])
    sys.modules[NATIVE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NATIVE])

    from headlong.kernels.cpu import memory, usable_isas

    assert set(usable_isas()) == {"avx2", "avx512bw", "avx512vnni", "neon", "portable"}
    # AddressSanitizer sees no bounds within a mapping, so each weight, cache and buffer gets its own block of the heap.
    memory.reserve, memory._CHUNK = reserve_on_the_heap, 0


def reserve_on_the_heap(size, *, huge_pages):
    with torch._C.DisableTorchFunction():  # a recording refuses PyTorch's operations
        return torch.zeros(size, dtype=torch.uint8).numpy()


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "triton" not in item.name]
