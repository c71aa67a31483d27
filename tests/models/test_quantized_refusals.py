"""Quantized checkpoints that do not load, and say why before any weight is read."""

import math

import pytest
import torch

from headlong.layers.weights import Weights
from tests.families import save_case
from tests.models.oracle import assert_refused
from tests.models.quantized_files import METHODS, SIZES, compressed, modelopt, save_quantized
from tests.tiny import edit_json, edited_weights, save_llama

LAYER = "model.layers.1.mlp.down_proj"
ACT_ORDER, PACKED_ACT_ORDER = "gptq int4, zeros, act-order", "packed int4, zeros, act-order"
AWQ, GPTQ, PACKED = (METHODS[name][0] for name in ("awq", "gptq int4", "packed int4"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("plain"), **SIZES)


@pytest.fixture
def before_any_weight(monkeypatch):
    monkeypatch.setattr(Weights, "stack", lambda *_: pytest.fail("a weight was read"))


def with_first(tensor, value):
    tensor.view(-1)[0] = value
    return tensor


@pytest.mark.usefixtures("before_any_weight")
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (modelopt("NVFP4_AWQ"), "NVFP4_AWQ"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "W4A16_AWQ"}}), "W4A16_AWQ"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"version": None, "format": "marlin"}, "marlin"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "bits"),
        (AWQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"bits": 2}, "bits"),
        (GPTQ | {"bits": 3}, "bits"),
        (GPTQ | {"dynamic": {".*up_proj": {"bits": 3}}}, "bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"rotation": "hadamard"}, "hadamard"),
        (PACKED | {"format": "marlin-24"}, "marlin-24"),
        (PACKED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (PACKED | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (compressed("mxfp6-pack-quantized", num_bits=6, type="float", group_size=32), "mxfp6"),
        (compressed("mixed-precision", num_bits=4, type="float", group_size=64), "float4"),
        (compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16, symmetric=False), "symmetric"),
        (compressed("pack-quantized", num_bits=3, group_size=32), "int3"),
        (compressed("pack-quantized", num_bits=4, strategy="group"), "group_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_setting(tiny_copy, config, cause):
    edit_json(tiny_copy / "config.json", quantization_config=config)
    assert_refused(tiny_copy, "quantization_config", cause)


@pytest.mark.usefixtures("before_any_weight")
@pytest.mark.parametrize(
    ("method", "leaf", "damage", "cause"),
    [
        ("awq", "scales", None, "missing"),
        ("awq", "scales", lambda scales: scales[1:], "[5, 96]"),
        ("awq", "scales", lambda scales: with_first(scales, math.nan), "finite"),
        ("awq", "qzeros", None, "missing"),
        ("awq", "qweight", lambda words: words.short(), "I16"),
        ("awq", "qweight", lambda words: words.flatten(), "[2112]"),
        ("fbgemm", "weight_scale", lambda scales: with_first(scales, -math.inf), "finite"),
        ("fbgemm", "weight_scale", lambda scales: scales.byte(), "U8"),
        ("modelopt nvfp4", "weight_scale_2", None, "missing"),
        ("modelopt nvfp4", "weight_scale", lambda scales: scales.view(torch.uint8), "U8"),
        ("modelopt nvfp4", "weight_scale", lambda scales: with_first(scales, math.nan), "finite"),
        ("compressed nvfp4", "weight_global_scale", torch.zeros_like, "damaged"),
        ("compressed mxfp4", "weight_scale", lambda scales: with_first(scales, 255), "finite"),
        ("packed int4", "weight_shape", lambda shape: shape * 2, "[192, 352]"),
        (PACKED_ACT_ORDER, "weight_zero_point", None, "missing"),
        (PACKED_ACT_ORDER, "weight_g_idx", None, "missing"),
        (PACKED_ACT_ORDER, "weight_g_idx", lambda groups: with_first(groups, -1), "groups of 32"),
        (ACT_ORDER, "g_idx", None, "missing"),
        (ACT_ORDER, "g_idx", lambda groups: groups[1:], "[175]"),
        (ACT_ORDER, "g_idx", lambda groups: with_first(groups, 6), "groups of 32"),
        (ACT_ORDER, "g_idx", torch.zeros_like, "groups of 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_tensor(plain, tmp_path, method, leaf, damage, cause):
    folder, name = save_quantized(plain, tmp_path, *METHODS[method])[0], f"{LAYER}.{leaf}"
    with edited_weights(folder) as tensors:
        tensor = tensors.pop(name)
        if damage:
            tensors[name] = damage(tensor)
    assert_refused(folder, name, cause)


@pytest.mark.usefixtures("before_any_weight")
@pytest.mark.parametrize(
    ("method", "config", "cause"),
    [
        ("awq", None, "no quantization_config"),
        ("awq", GPTQ, "implies"),
        ("awq", PACKED, "does not provide"),
        ("modelopt nvfp4", None, "no quantization_config"),
        ("modelopt nvfp4", modelopt("FP8"), "does not provide"),
        ("modelopt nvfp4", modelopt("MXFP4"), "F8_E4M3"),
        ("gptq int4", AWQ, "implies"),
        ("gptq int4", GPTQ | {"bits": 8}, "implies"),
        ("gptq int4", GPTQ | {"group_size": 64}, "implies"),
        ("packed int8 by channel, zeros", PACKED, "at 4 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_is_not_the_files_own(plain, tmp_path, method, config, cause):
    assert_refused(save_quantized(plain, tmp_path, config, METHODS[method][1])[0], cause)


def test_a_bias_that_the_model_has_no_place_for(plain, tmp_path):
    folder, _ = save_quantized(plain, tmp_path, *METHODS["gptq int4"])
    with edited_weights(folder) as tensors:
        tensors[f"{LAYER}.bias"] = torch.ones(96)
    assert_refused(folder, f"{LAYER}.bias")


def test_gpt2_in_gptq(tmp_path):
    edit_json(save_case(tmp_path, "gpt2") / "config.json", quantization_config=GPTQ)
    assert_refused(tmp_path, "GPT-2", "gptq")
