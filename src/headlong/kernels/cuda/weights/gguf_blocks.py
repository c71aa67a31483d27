"""Takes GGUF's blocks apart, into codes, scales and factors. No value changes."""

import torch
from torch import Tensor

from headlong.kernels.cuda.weights.packing import Unpacked

# The bytes of a block's parts, in order.
_PARTS = {
    "Q8_0": {"d": 2, "low": 32},
    "Q4_0": {"d": 2, "low": 16},
    "Q4_1": {"d": 4, "low": 16},
    "Q5_0": {"d": 2, "high": 4, "low": 16},
    "Q5_1": {"d": 4, "high": 4, "low": 16},
    "Q2_K": {"scales": 16, "low": 64, "d": 4},
    "Q3_K": {"high": 32, "low": 64, "scales": 8, "high_scales": 4, "d": 2},
    "Q4_K": {"d": 4, "scales": 12, "low": 128},
    "Q5_K": {"d": 4, "scales": 12, "high": 32, "low": 128},
    "Q6_K": {"low": 128, "high": 64, "scales": 16, "d": 2},
    "IQ4_NL": {"d": 2, "low": 16},
    "IQ4_XS": {"d": 2, "high_scales": 2, "scales": 4, "low": 128},
}


def unpack_gguf(kind: str, rows: Tensor) -> Unpacked:
    sizes = _PARTS[kind]
    blocks = rows.unflatten(1, (-1, sum(sizes.values())))
    part = dict(zip(sizes, blocks.split(list(sizes.values()), 2), strict=True))
    d = part["d"].flatten(1).contiguous().view(torch.float16 if sizes["d"] == 2 else torch.int32)
    codes = _codes(kind, part).flatten(1)
    if "scales" not in part:
        return Unpacked(codes, d)
    if d.dtype is torch.int32:
        d = d ^ -(2**31)  # these types subtract their minimum
    return Unpacked(codes, _scales(kind, part).flatten(1), d)


def _codes(kind: str, part: dict[str, Tensor]) -> Tensor:
    match kind:
        case "Q8_0":
            return part["low"] ^ 128
        case "Q5_0" | "Q5_1":
            return _fields(part["low"], 4, 16) | _fields(part["high"], 1, 1) << 4
        case "Q2_K":
            return _fields(part["low"], 2, 32)
        case "Q3_K":
            return _fields(part["low"], 2, 32) | _fields(part["high"], 1, 32) << 2
        case "Q4_K":
            return _fields(part["low"], 4, 32)
        case "Q5_K":
            return _fields(part["low"], 4, 32) | _fields(part["high"], 1, 32) << 4
        case "Q6_K":
            return _fields(part["low"], 4, 64) | _fields(part["high"], 2, 32) << 4
    return _fields(part["low"], 4, 16)


def _scales(kind: str, part: dict[str, Tensor]) -> Tensor:
    own = part["scales"]
    match kind:
        case "Q2_K":
            return own
        case "Q3_K":
            return (_fields(own, 4, 8) | _fields(part["high_scales"], 2, 4) << 4).char() - 32
        case "IQ4_XS":
            return (_fields(own, 4, 1) | _fields(part["high_scales"], 2, 1) << 4).char() - 32
        case "Q6_K":
            return own.view(torch.int8)
    first, second, rest = own.chunk(3, 2)  # eight scales and eight minimums, of six bits
    scales = torch.cat([first & 63, rest & 15 | first >> 6 << 4], 2)
    minimums = torch.cat([second & 63, rest >> 4 | second >> 6 << 4], 2)
    return scales.short() | minimums.short() << 8


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes gives the lowest field of all its bytes, then the next field of all, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return torch.flatten(data.unflatten(2, (-1, 1, run)) >> shifts & (1 << bits) - 1, 2)
