"""LoRA adapters as the two arrays that TensorRT-LLM's requests carry."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headlong.layers.adapters import LowRank
from headlong.types.adapters import Target
from headlong.types.errors import ModelError

# By module number, as TensorRT-LLM's converter writes them. Its documentation swaps 5 and 7.
_MODULES = [
    ("q_proj", "k_proj", "v_proj"),
    *((name,) for name in ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj", "up_proj")),
]


def read_changes(weights: Any, config: Any, targets: Sequence[Target]) -> dict[str, LowRank]:
    rows, table = _matrix("weights", weights).float(), _matrix("config", config)
    if table.shape[1] != 3 or table.is_floating_point() or len(table) != len(rows):
        raise ModelError(f"config must hold integers [{len(rows)}, 3], a (module, layer, rank) for each row of weights")
    by_place = {(int(found[1]), found[2]): t for t in targets if (found := re.search(r"\.(\d+)\.\w+\.(\w+)$", t.name))}
    changes: dict[str, LowRank] = {}
    for row, (module, layer, rank) in zip(rows, table.tolist(), strict=True):
        names = _MODULES[module] if 0 <= module < len(_MODULES) else ()
        if not names or any((layer, name) not in by_place for name in names):
            raise ModelError(f"config names module {module} of layer {layer}, which the model does not have")
        parts = [by_place[layer, name] for name in names]
        sizes = [rank * parts[0].in_features, *(part.out_features * rank for part in parts)]
        if rank < 1 or sum(sizes) > len(row) or row[sum(sizes) :].any():
            raise ModelError(
                f"module {module} of layer {layer} takes {sum(sizes)} weights at the rank {rank}, then only zeros, "
                f"which its row of {len(row)} does not fit"
            )
        a, *bs = row[: sum(sizes)].split(sizes)
        for part, b in zip(parts, bs, strict=True):
            change = LowRank(a.reshape(rank, -1), b.reshape(-1, rank))
            if earlier := changes.get(part.name):  # such as fused QKV and q_proj, whose updates are summed
                change = LowRank(torch.cat([earlier.a, change.a]), torch.cat([earlier.b, change.b], dim=1))
            changes[part.name] = change
    return changes


def _matrix(name: str, value: Any) -> Tensor:
    """Converts to a 2-D tensor. TensorRT-LLM's files have a leading dimension of 1, which is dropped."""
    try:
        tensor = value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        raise ModelError(f"{name} must be an array of numbers") from None
    tensor = tensor[0] if tensor.ndim == 3 and len(tensor) == 1 else tensor
    if tensor.ndim != 2:
        raise ModelError(f"{name} must have two dimensions, not the shape {list(tensor.shape)}")
    return tensor
