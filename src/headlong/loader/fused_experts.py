"""Experts that are fused in 3-D tensors, as transformers holds them, seen as the matrices of single experts.

A stack is [experts, out, in], with the gates before the ups. In gpt-oss's *interleaved* layout it is
[experts, in, out], gates and ups alternate, and there are biases [experts, out]. Qwen3-VL-MoE was published with
*turned* stacks, which are [experts, in, out] and otherwise as usual.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from headlong.loader.tensor_files import TensorHeader

# The suffix is empty for the weights, and else names a tensor that goes with them, such as `scale_inv`.
STACKED = re.compile(r"(?P<stack>(?P<home>.*\.experts)\.(?P<projections>gate_up|up|down)_proj)(?:_(?P<suffix>\w+))?")


class ExpertPart(NamedTuple):
    """Where one projection of one expert lies in a stack."""

    expert: int
    outputs: slice
    transposed: bool

    def of(self, stack: Tensor) -> Tensor:
        return (stack[self.expert].T if self.transposed else stack[self.expert])[self.outputs]


def are_turned(headers: Mapping[str, TensorHeader]) -> bool:
    """One layer's two stacks tell, since no sizes give a turned pair the shapes of a usual one."""
    gate_up = next((name for name in headers if name.endswith(".experts.gate_up_proj")), "")
    if not (down := headers.get(gate_up.removesuffix("gate_up_proj") + "down_proj")) or len(down.shape) != 3:
        return False
    count, width, hidden = down.shape
    return headers[gate_up].shape == (count, hidden, 2 * width)


def split_outputs(match: re.Match[str], expert: int, outputs: int, interleaved: bool) -> dict[str, range]:
    """The names of the layers that a stack fuses for one expert, each with its own of the outputs."""
    parts = match["projections"].split("_")
    count, width = len(parts), outputs // len(parts)
    return {
        f"{match['home']}.{expert}.{part}_proj": range(i, outputs, count)
        if interleaved
        else range(i * width, (i + 1) * width)
        for i, part in enumerate(parts)
    }


def check_stack(match: re.Match[str], header: TensorHeader, rank: int, outputs_axis: int) -> None:
    shape = header.shape
    if len(shape) != rank or not all(shape) or shape[outputs_axis] % len(match["projections"].split("_")):
        raise header.error(f"has the shape {list(shape)}, which is not that of fused experts")


def split_experts(
    name: str, header: TensorHeader, interleaved: bool, turned: bool
) -> Iterator[tuple[str, TensorHeader, ExpertPart]]:
    """Yields the name, header and place of each matrix or bias in a stack of floats, and nothing for another tensor."""
    if not (match := STACKED.fullmatch(name)) or not (
        match["suffix"] is None or (interleaved and match["suffix"] == "bias")
    ):
        return
    leaf = match["suffix"] or "weight"
    transposed = (interleaved or turned) and leaf == "weight"
    check_stack(match, header, 3 if leaf == "weight" else 2, 1 + transposed)
    outputs, *inputs = header.shape[:0:-1] if transposed else header.shape[1:]
    for expert in range(header.shape[0]):
        for layer, own in split_outputs(match, expert, outputs, interleaved).items():
            index = f"{expert}, {':, ' * transposed}{own.start}:{own.stop}{f':{own.step}' * (own.step > 1)}"
            part = header._replace(name=f"{header.name}[{index}]", shape=(len(own), *inputs))
            yield f"{layer}.{leaf}", part, ExpertPart(expert, slice(own.start, own.stop, own.step), transposed)
