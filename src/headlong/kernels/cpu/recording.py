"""A list of native calls, and the guard that keeps PyTorch's own work out of one."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

import headlong.kernels.cpu._native as _native

# What may be done to a tensor without touching its values.
_VIEWS = frozenset({"__getitem__", "view", "unflatten", "split", "chunk", "transpose", "as_strided"})
_LOOKS = frozenset({"__get__", "__len__", "__dlpack__", "__dlpack_device__", "size", "stride", "dim", "is_conj"})


class Recording:
    """Holds addresses, not tensors: whoever made it keeps the weights and inputs alive."""

    def __init__(self, machine: Any, calls: list[Any]) -> None:
        self._machine = machine
        self._program = _native.Program(calls)

    def run(self, rows: int) -> None:
        """Runs every call on the first `rows` rows of its tensors, with the GIL released."""
        self._machine.run(self._program, rows)


class OnlyViews(TorchFunctionMode):
    """Fails on any PyTorch operation that would run once, while recording, and be missing from each replay."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", repr(func))
        result = func(*args, **(kwargs or {}))
        copied = name == "__getitem__" and isinstance(result, Tensor) and result._base is None
        if copied or (name not in _VIEWS and name not in _LOOKS):
            raise RuntimeError(f"{name} is a PyTorch operation, which cannot be recorded; use the ops of Kernels")
        return result
