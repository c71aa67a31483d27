"""Files that their formats' makers have quantized and saved themselves.

The tests need the packages nvidia-modelopt and compressed-tensors, and llama.cpp as llama_cpp.py says.
"""

import copy
import subprocess

import gguf
import pytest
import safetensors.torch
import torch

from headlong.kernels.cpu import CpuKernels
from headlong.layers.rotary import Lengths
from headlong.layers.weights import Weights
from headlong.loader.checkpoint import open_checkpoint
from headlong.loader.config import read_config
from headlong.loader.filling import fill
from tests.families import save_case
from tests.models.oracle import load
from tests.slow.llama_cpp import needs_llama_cpp, run_converter, run_headlong, run_llama_cpp
from tests.tiny import edit_json, save_llama

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
FAMILIES = {"qwen3": SIZES, "qwen3_moe": SIZES | {"moe_intermediate_size": 128}, "gpt_oss": SIZES}
ROUNDING = {"fp8": 0.04, "nvfp4": 0.12, "mxfp4": 0.15, "int4": 0.15}  # a misplaced value or scale errs by about 1

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_loads(folder, plain, kinds):
    """Every tensor has its place, and each matrix stays quantized, and is the original but for rounding."""
    family, config = read_config(folder)
    ours, original = (open_checkpoint(each, *read_config(each), torch.float32) for each in (folder, plain))
    weights = Weights(ours, kernels := CpuKernels(1))
    family(config, weights, Lengths(64, 64))
    ours.check_all_used(weights.parameters, config.unused)
    fill(weights.parameters, ours)
    quantized = [(matrix, parts) for matrix, parts, *_ in weights.parameters.matrices if matrix.kind]
    assert {matrix.kind for matrix, _ in quantized} == kinds
    assert any(".experts." in parts[0].name for _, parts in quantized) == config.has_experts
    for matrix, parts in quantized:
        held = kernels.embed(torch.arange(matrix.out_features).int(), matrix)
        read, exact = (torch.cat([each.read(part.name, part.shape) for part in parts]) for each in (ours, original))
        assert torch.equal(held, read)
        assert (held - exact).norm() < ROUNDING[matrix.kind] * exact.norm(), parts[0].name
    return ours


def export_with_modelopt(plain, folder, *presets):
    """A second preset is for the attention layers."""
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    settings = copy.deepcopy(getattr(quantization, presets[0]))
    for preset in presets[1:]:
        own = [each for each in getattr(quantization, preset)["quant_cfg"] if "cfg" in each]
        settings["quant_cfg"] += [each | {"quantizer_name": "*self_attn" + each["quantizer_name"]} for each in own]
    model = quantization.quantize(load(plain), settings, lambda model: model(torch.randint(300, (4, 64))))
    export_hf_checkpoint(model, export_dir=folder)
    return folder


@pytest.mark.parametrize(
    ("family", "presets", "kinds"),
    [
        *((family, ["NVFP4_DEFAULT_CFG"], {"nvfp4"}) for family in FAMILIES),
        *((family, ["FP8_DEFAULT_CFG"], {"fp8"}) for family in FAMILIES),
        ("qwen3_moe", ["NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG"], {"nvfp4", "fp8"}),
        ("qwen3", ["FP8_PER_CHANNEL_PER_TOKEN_CFG"], {"fp8"}),
        ("qwen3", ["FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"], {"fp8"}),
        ("qwen3", ["W4A8_NVFP4_FP8_CFG"], {"nvfp4"}),
        ("qwen3", ["MXFP4_DEFAULT_CFG"], {"mxfp4"}),
        ("qwen3", ["MXFP8_DEFAULT_CFG"], {"fp8"}),
    ],
    ids=str,
)
def test_modelopt(tmp_path, family, presets, kinds):
    plain = save_case(tmp_path / "plain", family, **FAMILIES[family])
    assert_loads(folder := export_with_modelopt(plain, tmp_path / "exported", *presets), plain, kinds)
    edit_json(folder / "config.json", drop=["quantization_config"])  # which leaves hf_quant_config.json
    assert_loads(folder, plain, kinds)


def test_nvfp4_has_the_values_of_modelopts_dequantizer(tmp_path):
    plain = save_case(tmp_path / "plain", "qwen3", **SIZES)
    folder, layer = (
        export_with_modelopt(plain, tmp_path / "exported", "NVFP4_DEFAULT_CFG"),
        "model.layers.1.mlp.up_proj",
    )
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    tensors, shape = safetensors.torch.load_file(folder / "model.safetensors"), torch.Size([256, 128])
    theirs = NVFP4QTensor(shape, torch.float32, tensors[f"{layer}.weight"]).dequantize(
        scale=tensors[f"{layer}.weight_scale"], double_scale=tensors[f"{layer}.weight_scale_2"], block_sizes={-1: 16}
    )
    ours = assert_loads(folder, plain, {"nvfp4"}).read(f"{layer}.weight", shape)
    torch.testing.assert_close(ours, theirs, rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("scheme", "kind"),
    [("NVFP4", "nvfp4"), ("MXFP4", "mxfp4"), ("MXFP8", "fp8"), ("W4A16", "int4"), ("W4A16_ASYM", "int4")],
)
def test_compressed_tensors(tmp_path, scheme, kind):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, expected = load(plain := save_case(tmp_path / "plain", "qwen3", **SIZES)), {}
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if own := getattr(layer, "quantization_scheme", None):
            groups, whole = layer.weight.unflatten(1, (-1, own.weights.group_size)), None
            if kind == "nvfp4":
                whole = layer.weight_global_scale.copy_(generate_gparam(groups.min(), groups.max()))
            scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), own.weights, whole)
            layer.weight_scale.copy_(scales)
            if not own.weights.symmetric:
                layer.weight_zero_point.copy_(zeros)
            expected[name] = quantization.fake_quantize(layer.weight, scales, zeros, own.weights, global_scale=whole)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder := tmp_path / "exported")
    compressor.update_config(folder)
    ours = assert_loads(folder, plain, {kind})
    for name, theirs in expected.items():
        torch.testing.assert_close(ours.read(f"{name}.weight", theirs.shape), theirs, rtol=3e-7, atol=0)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = save_llama(tmp_path_factory.mktemp("llama"), hidden_size=256, intermediate_size=512, head_dim=64)
    run_converter([folder])
    return folder / "plain.gguf"


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "MXFP4"])
def test_llama_cpp(converted, tmp_path, caplog, kind):
    """Each engine rounds its activations in its own way, which matters less than the rounding of the weights."""
    plain, path = converted, tmp_path / "quantized.gguf"
    chosen = ["--tensor-type", "ffn_.*=mxfp4", plain, path, "Q8_0"] if kind == "MXFP4" else [plain, path, kind]
    subprocess.run(["llama-quantize", *chosen, "1"], check=True)
    assert kind in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    tokens, logits = run_llama_cpp(path)
    ours = run_headlong(path, tokens, dtype="auto")
    assert (ours - logits).abs().mean() < (ours - run_headlong(plain, tokens)).abs().mean() / 3
    assert "is dequantized" not in caplog.text
