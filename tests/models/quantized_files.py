"""Writes quantized checkpoints by their makers' rules. It shares no code with the reader.

Each writer turns a weight into a layer's tensors, and the float32 weight that those stand for.
"""

import shutil
from functools import partial

import numpy as np
import torch

from tests.tiny import edit_json, edited_weights

# Several groups of 32 each way. The MLP's last group is partial, and half of its width ends inside a group.
SIZES = {"hidden_size": 96, "intermediate_size": 176, "head_dim": 24}


def pack(fields, bits, axis, order=None):
    """Neighbours along the axis share an int32, the first in its lowest bits, unless `order` says who goes where."""
    fields, count = np.moveaxis(fields.numpy().astype(np.uint32), axis, 0), 32 // bits
    words = np.zeros((-(-len(fields) // count), fields.shape[1]), np.uint32)
    for place, member in enumerate(order or range(count)):
        own = fields[member::count]
        words[: len(own)] |= own << np.uint32(place * bits)
    return torch.from_numpy(np.moveaxis(words, 0, axis).copy().view(np.int32))


def round_to_integers(weight, bits, group, symmetric, scattered):
    """Unsigned values, scales, zeros, each input's group, and their product. Zeros include both ends of the range."""
    (outputs, inputs), most = weight.shape, 2**bits - 1
    groups = torch.arange(inputs) // (inputs if group == -1 else group)
    if scattered:  # alike in layers of one width, as it is in those that share their input
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    shape = outputs, int(groups.max()) + 1
    scales = (weight.std() * (4 + 4 * torch.rand(shape)) / most).half()
    zeros = torch.full(shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-2, 3, shape) * 2 ** (bits - 4)
        zeros[1, 0], zeros[7, 0], zeros[2, -1] = 0, 0, most
    values = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, most).long()
    return values, scales, zeros, groups.int(), (values - zeros[:, groups]) * scales[:, groups].float()


def write_fp8(weight, block=None, shape=None, name="weight_scale", extras=()):
    """By default the whole weight has one scale. A side of `block` may exceed the weight's."""
    (outputs, inputs), (height, width) = weight.shape, block or weight.shape
    scales = weight.abs().max() / 448 * (1 + 7 * torch.rand(-(-outputs // height), -(-inputs // width)))
    spread = scales[torch.arange(outputs) // height][:, torch.arange(inputs) // width]
    values = (weight / spread).to(torch.float8_e4m3fn)
    tensors = {"weight": values, name: scales if shape is None else scales.reshape(shape)}
    return tensors | {extra: torch.tensor(0.01) for extra in extras}, values.float() * spread


def write_awq(weight, group):
    values, scales, zeros, _, product = round_to_integers(weight, 4, group, False, False)
    qweight, qzeros = (pack(fields.T, 4, 1, [0, 2, 4, 6, 1, 3, 5, 7]) for fields in (values, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, product


def write_gptq(weight, bits, group, symmetric, scattered, v2):
    values, scales, zeros, groups, product = round_to_integers(weight, bits, group, symmetric, scattered)
    qzeros = pack(zeros.T, bits, 1) - (0 if v2 else pack(torch.ones_like(zeros.T), bits, 1))
    return {"qweight": pack(values.T, bits, 0), "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, product


def write_compressed(weight, bits, group, symmetric, scattered, packed, packed_zeros):
    values, scales, zeros, groups, product = round_to_integers(weight, bits, group, symmetric, scattered)
    tensors, middle = {"weight_scale": scales}, 2 ** (bits - 1)
    if packed:
        tensors |= {"weight_packed": pack(values, bits, 1), "weight_shape": torch.tensor(weight.shape)}
    else:
        tensors["weight"] = (values - middle).to(torch.int8)
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros, bits, 0) if packed_zeros else (zeros - middle).to(torch.int8)
    return tensors | ({"weight_g_idx": groups} if scattered else {}), product


FP4_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def spread(scales, group, inputs):
    return scales.repeat_interleave(group, 1)[:, :inputs]


def round_to_fp4(weight, scales):
    """The bytes, with an even input in each low half, and the values that they stand for."""
    codes = ((weight / scales)[..., None] - FP4_VALUES).abs().argmin(-1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), FP4_VALUES[codes]


def write_mxfp4(weight, name="weight"):
    outputs, inputs = weight.shape
    exponents = weight.std().log2().floor() - torch.randint(2, (outputs, -(-inputs // 32)))
    packed, values = round_to_fp4(weight, scales := spread(2**exponents, 32, inputs))
    return {name: packed, "weight_scale": (exponents + 127).byte()}, values * scales


def write_nvfp4(weight, group=16, divides=False):
    """As ModelOpt does, or if its scale for the tensor `divides`, as compressed-tensors does."""
    (outputs, inputs), whole = weight.shape, weight.std() / 448 * (1 + torch.rand(()))
    stored = (100 + 200 * torch.rand(outputs, inputs // group)).to(torch.float8_e4m3fn)
    packed, values = round_to_fp4(weight, (scales := spread(stored.float(), group, inputs)) * whole)
    if not divides:
        tensors = {"weight": packed, "weight_scale_2": whole, "input_scale": torch.tensor(0.01)}
        return tensors | {"weight_scale": stored}, values * scales * whole
    tensors = {"weight_packed": packed, "weight_global_scale": 1 / whole[None], "input_global_scale": torch.ones(1)}
    return tensors | {"weight_scale": stored}, values * scales * (1 / tensors["weight_global_scale"])


def write_mxfp8(weight):
    outputs, inputs = weight.shape
    exponents = (weight.abs().max() / 448).log2().ceil() + torch.randint(3, (outputs, -(-inputs // 32)))
    values = (weight / (scales := spread(2**exponents, 32, inputs))).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": (exponents + 127).byte()}, values.float() * scales


def write_modelopt_blocks(weight):
    tensors, product = write_fp8(weight, (32, 32))
    return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, product


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]} | settings


def awq(group):
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return config, partial(write_awq, group=group)


def gptq(bits, group, symmetric=False, scattered=False, v2=False):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": scattered}
    write = partial(write_gptq, bits=bits, group=group, symmetric=symmetric, scattered=scattered, v2=v2)
    return config | ({"checkpoint_format": "gptq_v2"} if v2 else {}), write


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}
    return config | {"ignore": ["lm_head"], "sparsity_config": {}, "transform_config": {}}


def compressed_fp8(strategy, block_structure=None, **layout):
    config = compressed("float-quantized", num_bits=8, type="float", strategy=strategy, block_structure=block_structure)
    return config, partial(write_fp8, **{"block": block_structure} | layout)


def compressed_int(bits, group, symmetric=True, scattered=False, packed=True, packed_zeros=True):
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "actorder": "group" if scattered else "weight"}
    weights |= {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    write = partial(
        write_compressed,
        bits=bits,
        group=group,
        symmetric=symmetric,
        scattered=scattered,
        packed=packed,
        packed_zeros=packed and packed_zeros,
    )
    return compressed("pack-quantized" if packed else "int-quantized", **weights), write


_FP8, _ROW = {"quant_method": "fp8", "activation_scheme": "dynamic"}, (1, 1 << 20)
METHODS = {
    "fp8 by tensor, static": (
        _FP8 | {"activation_scheme": "static"},
        partial(write_fp8, shape=(), extras=["input_scale", "k_scale"]),
    ),
    "fp8 by channel": (_FP8, partial(write_fp8, block=_ROW, shape=(-1,))),
    "fp8 by block": (
        _FP8 | {"weight_block_size": [32, 64]},
        partial(write_fp8, block=(32, 64), name="weight_scale_inv"),
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, partial(write_fp8, block=_ROW)),
    "compressed fp8 by tensor": compressed_fp8("tensor", shape=(1,), extras=["input_scale"]),
    "compressed fp8 by channel": compressed_fp8("channel", block=_ROW),
    "compressed fp8 by block": compressed_fp8("block", [64, 32]),
    "compressed int8": compressed_int(8, -1, packed=False),
    "compressed int8, zeros": compressed_int(8, 32, symmetric=False, packed=False),
    "packed int4": compressed_int(4, 32),
    "packed int4, zeros, act-order": compressed_int(4, 32, symmetric=False, scattered=True),
    "packed int4, unpacked zeros": compressed_int(4, 32, symmetric=False, packed_zeros=False),
    "packed int8 by channel, zeros": compressed_int(8, -1, symmetric=False),
    "awq": awq(32),
    "awq in groups of 48": awq(48),
    "gptq int4": gptq(4, 32, symmetric=True),
    "gptq int4, zeros, act-order": gptq(4, 32, scattered=True),
    "gptq int4 by channel, v2": gptq(4, -1, v2=True),
    "gptq int8, zeros": gptq(8, 64),
    "gptq int8, act-order, v2": gptq(8, 32, scattered=True, v2=True),
    "modelopt fp8": (modelopt("FP8"), partial(write_fp8, shape=(), extras=["input_scale"])),
    "modelopt fp8 by block": (modelopt("FP8_PB_WO", group_size=32), write_modelopt_blocks),
    "modelopt mxfp8": (modelopt("MXFP8"), write_mxfp8),
    "modelopt mxfp4": (modelopt("W4A8_MXFP4_FP8", group_size=32), write_mxfp4),
    "modelopt nvfp4": (modelopt("NVFP4"), write_nvfp4),
    "compressed mxfp4": (
        compressed("mxfp4-pack-quantized", num_bits=4, type="float", strategy="group", group_size=32),
        partial(write_mxfp4, name="weight_packed"),
    ),
    "compressed nvfp4": (
        compressed("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16),
        partial(write_nvfp4, divides=True),
    ),
}


def is_projection(layer):
    return layer.endswith(("_proj", "_proj_with_mqa", ".w1", ".w2", ".w3"))


def save_quantized(plain, folder, config, write, chosen=is_projection):
    """Returns a quantized copy of a model's folder, and a copy that holds the dequantized weights."""
    quantized, dequantized = (shutil.copytree(plain, folder / name) for name in ("quantized", "dequantized"))
    quantize_layers(quantized, dequantized, write, chosen)
    edit_json(quantized / "config.json", quantization_config=config)
    return quantized, dequantized


def quantize_layers(quantized, dequantized, write, chosen):
    torch.manual_seed(0)
    with edited_weights(quantized) as tensors, edited_weights(dequantized) as products:
        for name in sorted(tensors):
            if name.endswith(".weight") and chosen(layer := name.removesuffix(".weight")):
                own, products[name] = write(tensors.pop(name).float())
                tensors |= {f"{layer}.{leaf}": tensor.contiguous() for leaf, tensor in own.items()}
