"""The layout of quantized weights: one for every format of integer or four-bit codes, at the checkpoint's size.

A code's bits lie in one or two *planes*, so that 5 bits are 4 + 1. A row of `data` holds its low plane and then its
high one. In a plane of b bits, each *block* of 32 inputs is four *units* of b bytes. Unit t holds the block's inputs
8q + 2t + e, for q < 4 and e < 2, in its field 4e + q. Those are the inputs that one thread gives a tensor core, so a
tile is decoded where it is loaded. FP8 has no planes, and is a plain [out, in].

`scales` has an entry for each group of inputs. `factors` multiply them, and have one for each `factor_group`.

    format                  scales                                       factors
    fp8                     float32
    int8, int4              float32, whose lowest byte is the zero
    GGUF, blocks of 32      float16
    GGUF, blocks of 256     integers                                     float16
    mxfp4, nvfp4            E8M0 or E5M3, and less than 2                float32, one for each output

If a GGUF type adds a minimum, the high half of each entry is the minimum's.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Packing(NamedTuple):
    low: int  # bits in each plane
    high: int
    scales: torch.dtype
    factors: torch.dtype | None = None
    zero: int = 0  # if every group has the same
    group: int = 0  # if the format fixes it


PACKINGS = {
    "fp8": Packing(0, 0, torch.float32),
    "int8": Packing(8, 0, torch.float32),
    "int4": Packing(4, 0, torch.float32),
    "mxfp4": Packing(4, 0, torch.uint8, torch.float32, group=32),
    "nvfp4": Packing(4, 0, torch.uint8, torch.float32, group=16),
    "Q8_0": Packing(8, 0, torch.float16, zero=128, group=32),
    "Q4_0": Packing(4, 0, torch.float16, zero=8, group=32),
    "Q4_1": Packing(4, 0, torch.int32, group=32),
    "Q5_0": Packing(4, 1, torch.float16, zero=16, group=32),
    "Q5_1": Packing(4, 1, torch.int32, group=32),
    "Q2_K": Packing(2, 0, torch.uint8, torch.int32, group=16),
    "Q3_K": Packing(2, 1, torch.int8, torch.float16, zero=4, group=16),
    "Q4_K": Packing(4, 0, torch.int16, torch.int32, group=32),
    "Q5_K": Packing(4, 1, torch.int16, torch.int32, group=32),
    "Q6_K": Packing(4, 2, torch.int8, torch.float16, zero=32, group=16),
    "IQ4_NL": Packing(4, 0, torch.float16, group=32),
    "IQ4_XS": Packing(4, 0, torch.int8, torch.float16, group=32),
}
SUPER_BLOCK = 256  # the inputs that share a GGUF factor


class Unpacked(NamedTuple):
    """Whole rows, with one code a byte, and with scales and factors as they are stored."""

    codes: Tensor
    scales: Tensor
    factors: Tensor | None = None


def num_units(depth: int) -> int:
    """In each plane of a row. Blocks come in pairs, so that two units of any plane can be loaded as one."""
    return -(-depth // 64) * 8


def pack_planes(codes: Tensor, packing: Packing) -> Tensor:
    """From [outputs, inputs] to rows of `data`."""
    codes = pad(codes, (0, 8 * num_units(codes.shape[1]) - codes.shape[1]))
    fields = codes.unflatten(1, (-1, 4, 4, 2)).permute(0, 1, 3, 4, 2).flatten(1)  # by block, t, e and q
    planes = []
    for bits, lowest in [(packing.low, 0), (packing.high, packing.low)][: 1 + bool(packing.high)]:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
        own = (fields >> lowest & (1 << bits) - 1).unflatten(1, (-1, len(shifts)))
        planes.append((own << shifts).sum(2, dtype=torch.uint8))
    return torch.cat(planes, 1)


def unpack_mxfp4(codes: Tensor, exponents: Tensor) -> Unpacked:
    """A row's largest scale becomes its factor."""
    top = exponents.amax(1, keepdim=True).int()
    return Unpacked(codes, (exponents - top + 127).clamp_(min=1).byte(), torch.exp2(top.double() - 127).float())


def unpack_nvfp4(codes: Tensor, scales: Tensor, factors: Tensor) -> Unpacked:
    """E5M3 holds a 256th of any E4M3's magnitude as a normal number. A scale's sign or zero moves to the codes."""
    wide = scales.float()
    by_input = wide.repeat_interleave(16, 1)[:, : codes.shape[1]]
    codes = torch.where(by_input < 0, codes ^ 8, codes) * (by_input != 0)
    stored = (((wide.abs() / 256).view(torch.int32) >> 20) - (96 << 3)).clamp_(0, 255).byte()
    return Unpacked(codes, stored, (factors * 256 + 0 * wide.sum(1))[:, None])  # a NaN scale stays one, in the factor
