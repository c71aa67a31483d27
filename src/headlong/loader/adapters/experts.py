"""An adapter's changes to routed experts: fused, as PEFT's `target_parameters` writes them, or expert by expert."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.data import whole_panels
from headlong.loader.adapters.peft import AdapterTensors, read_changes
from headlong.loader.files import ADAPTER_CONFIG
from headlong.types.adapters import ExpertsTarget, StackChange, Target
from headlong.types.errors import ModelError

_TURNED_BEFORE = [0, 19, 1]  # older versions of PEFT take a stack [experts, out, in] for [experts, in, out]

_Factors = tuple[Tensor, Tensor]  # A [experts, in, rank], and B [experts, rank, out] with the scaling in it


def read_experts(
    state: AdapterTensors, targets: Sequence[ExpertsTarget], max_rank: int, dtype: torch.dtype
) -> dict[int, StackChange]:
    """By stack, of which each target has two. PEFT doubles the rank where it fuses gates and ups."""
    changes: dict[int, StackChange] = {}
    present = {name.rpartition(".experts.")[0] + ".experts" for name in state.unread}
    for number, target in enumerate(targets):
        if target.name not in present:
            continue
        if state.settings.use_dora:
            raise ModelError(f"use_dora is not supported on the routed experts {target.name}")
        is_fused = f"{target.name}.lora_A.weight" in state.unread
        for stack, (a, b) in _read_fused(state, target) if is_fused else _read_one_by_one(state, target):
            name, rank = f"{target.name}.{target.stack_names[stack]}", a.shape[2]
            if rank > max_rank * len(target.projections(stack)):
                raise ModelError(f"{name} has the rank {rank}, which is too high for max_lora_rank={max_rank}")
            spare = whole_panels(rank) - rank
            factors = F.pad(a, (0, spare)).to(dtype), F.pad(b, (0, 0, 0, spare)).to(dtype)
            if not all(factor.isfinite().all() for factor in factors):
                raise ModelError(f"{name} holds NaN or infinity")
            stored = (factor.contiguous().view(torch.uint8).numpy().tobytes() for factor in factors)
            changes[2 * number + stack] = StackChange(rank + spare, *stored)
    return changes


def _read_fused(state: AdapterTensors, target: ExpertsTarget) -> Iterator[tuple[int, _Factors]]:
    """PEFT wraps the module once for each stack. Only the nesting tells them apart: the first is innermost."""
    module, count = state.peft_name(target.name, f"{target.name}.lora_A.weight"), target.count
    stacks = [stack for stack, name in enumerate(target.stack_names) if state.targets_parameter(f"{module}.{name}")]
    if not stacks:
        raise ModelError(f"there are tensors for {module}, which target_parameters in {ADAPTER_CONFIG} leaves out")
    wrappers = {stack: target.name + ".base_layer" * (stack != stacks[-1]) for stack in stacks}
    is_turned = _is_turned(state, target, wrappers)
    for stack, wrapper in wrappers.items():
        rank, scaling = state.rank_and_scaling(f"{module}.{target.stack_names[stack]}")
        outputs, inputs = target.features(stack)[:: -1 if is_turned else 1]
        a = state.take(f"{wrapper}.lora_A.weight", (count * rank, inputs)).float().unflatten(0, (count, rank)).mT
        b = state.take(f"{wrapper}.lora_B.weight", (outputs, rank * count)).float().T.unflatten(0, (rank, count))
        a, b = (b.permute(1, 2, 0), a.mT) if is_turned else (a, b.transpose(0, 1))
        if target.interleaved and stack == 0:
            b = torch.cat([b[..., 0::2], b[..., 1::2]], dim=2)
        yield stack, (a, b * scaling)


def _is_turned(state: AdapterTensors, target: ExpertsTarget, wrappers: dict[int, str]) -> bool:
    """Whether A spans the outputs and B the inputs. The shapes say so, unless a lone stack is square."""
    for stack, wrapper in wrappers.items():
        outputs, inputs = target.features(stack)
        if outputs != inputs:
            return getattr(state.unread.get(f"{wrapper}.lora_A.weight"), "shape", ())[-1:] == (outputs,)
    version = re.findall(r"\d{1,9}", state.settings.peft_version or "")[:3]
    return not target.interleaved and bool(version) and list(map(int, version)) < _TURNED_BEFORE


def _read_one_by_one(state: AdapterTensors, target: ExpertsTarget) -> Iterator[tuple[int, _Factors]]:
    """As with transformers 4. A gate's and an up's ranks lie side by side. An expert left out gets zeros."""
    for stack in range(2):
        names, (outputs, inputs) = target.projections(stack), target.features(stack)
        width = outputs // len(names)
        modules = [[f"{target.name}.{expert}.{name}" for expert in range(target.count)] for name in names]
        found = read_changes(state, [Target(module, inputs, width) for own in modules for module in own])
        if not found:
            continue
        ranks = [max((len(found[module].a) for module in own if module in found), default=0) for own in modules]
        a, b = (
            torch.zeros(target.count, *shape, dtype=torch.float32)
            for shape in [(inputs, sum(ranks)), (sum(ranks), len(names), width)]
        )
        for part, (own, start) in enumerate(zip(modules, accumulate(ranks, initial=0), strict=False)):
            for expert, module in enumerate(own):
                if change := found.get(module):
                    rows = slice(start, start + len(change.a))
                    a[expert, :, rows], b[expert, rows, part] = change.a.T, change.b.T
        yield stack, (a, b.flatten(2))
