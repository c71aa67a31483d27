"""FP8, MXFP4, NVFP4, compressed-tensors, AWQ and GPTQ checkpoints, against the weights that they stand for."""

import itertools
import json
from functools import partial

import pytest
import safetensors.torch
import torch

from headlong.kernels.cpu import CpuKernels
from headlong.layers.rotary import Lengths
from headlong.layers.weights import Weights
from headlong.loader.checkpoint import open_checkpoint
from headlong.loader.config import read_config
from tests.families import ODD_SIZES, save_case
from tests.models.oracle import PROMPTS, TOLERANCE, assert_refused, assert_same_logits, compare_logits, generate, load
from tests.models.quantized_files import (
    FP4_VALUES,
    METHODS,
    SIZES,
    awq,
    compressed,
    compressed_fp8,
    gptq,
    is_projection,
    modelopt,
    pack,
    quantize_layers,
    save_quantized,
    write_nvfp4,
)
from tests.models.test_refill import SHARDS
from tests.parallel.harness import PIPELINE, TENSOR
from tests.tiny import edit_json, edited_weights, save_llama

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("plain"), attention_bias=True, **SIZES)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 384, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 1, "vocab_size": 320}
    return save_llama(tmp_path_factory.mktemp("wide"), **sizes)


def open_source(folder, widened=torch.float32):
    return open_checkpoint(folder, *read_config(folder), widened)


def assert_matches(quantized, dequantized, **options):
    assert_same_logits(quantized, model=load(dequantized), **options)


@pytest.mark.parametrize("method", METHODS)
def test_it_matches_transformers_on_the_dequantized_weights(plain, tmp_path, method):
    assert_matches(*save_quantized(plain, tmp_path, *METHODS[method]))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("outputs", [range(96), range(3, 4), range(13, 70)], ids=str)
def test_any_rows_are_read_exactly(plain, tmp_path, method, outputs):
    quantized, dequantized = save_quantized(plain, tmp_path, *METHODS[method])
    source, rows = open_source(quantized), slice(outputs.start, outputs.stop)
    expected = safetensors.torch.load_file(dequantized / "model.safetensors")[DOWN][rows]
    assert torch.equal(source.read(DOWN, (96, 176), (rows, slice(45, 150))), expected[:, 45:150])

    format, values, scales, zeros, factors = source.read_quantized(DOWN, outputs)
    kind, group, order, scale_dtype, symmetric = format
    assert source.format_of(DOWN, transposed=False) == format
    assert group.bit_count() == 1 or (kind, group) == ("fp8", 0)
    assert bool(order) == ("act-order" in method)
    own = torch.arange(176) // (group or 176)
    assert scales.shape == (len(outputs), own[-1] + 1)
    if kind.endswith("fp4"):
        weight = FP4_VALUES[values.long()] * (2 ** (scales - 127.0) if kind == "mxfp4" else scales.float())[:, own]
    else:
        assert torch.equal(scales.to(scale_dtype).float(), scales)
        assert kind == "fp8" or symmetric == bool((zeros == (8 if kind == "int4" else 128)).all())
        weight = (values.float() - (0 if kind == "fp8" else zeros[:, own])) * scales[:, own]
    weight = weight * factors[:, None] if kind == "nvfp4" else weight
    assert torch.equal(weight, expected[:, list(order)] if order else expected)
    assert source.format_of(DOWN, transposed=True) is None


def test_a_block_structure_in_its_earlier_spelling(tiny_copy):
    config = compressed("float-quantized", type="float", strategy="block", block_structure="16x32")
    edit_json(tiny_copy / "config.json", quantization_config=config)
    assert [rule.block for rule in read_config(tiny_copy)[1].quantization_config.rules] == [(16, 32)]


@pytest.mark.parametrize(
    ("family", "changes", "method"),
    [
        ("phi3 rotating half of each head", {}, "gptq int4, zeros, act-order"),
        ("mixtral", {}, "awq"),
        ("qwen3_moe", {}, "packed int4"),
        ("deepseek_v3", {}, "awq"),
        ("gemma3 multimodal", {}, "compressed fp8 by channel"),
        ("qwen2", ODD_SIZES, "packed int4, zeros, act-order"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_families(tmp_path, family, changes, method):
    assert_matches(*save_quantized(save_case(tmp_path / "plain", family, **changes), tmp_path, *METHODS[method]))


def test_shards_and_stages(plain, tmp_path):
    assert_matches(*save_quantized(plain, tmp_path, *METHODS["gptq int4, zeros, act-order"]), **TENSOR | PIPELINE)


def held_matrices(folder):
    family, config = read_config(folder)
    weights = Weights(open_source(folder, None), CpuKernels(1))
    family(config, weights, Lengths(64, 64))
    return [each.matrix for each in weights.parameters.matrices]


PUBLISHED = {name: method for name, method in METHODS.items() if "block" not in name and "48" not in name}
PUBLISHED |= {"fp8 by block": compressed_fp8("block", [128, 128]), "awq in groups of 128": awq(128)}


@pytest.mark.parametrize("method", PUBLISHED)
def test_a_cpu_holds_it_in_the_room_of_its_file(wide, tmp_path, method):
    """The embedding and the head too."""
    folder, _ = save_quantized(wide, tmp_path, *PUBLISHED[method], lambda layer: "norm" not in layer)
    matrices, stored = held_matrices(folder), (folder / "model.safetensors").stat().st_size
    assert all(matrix.kind for matrix in matrices)
    assert sum(matrix.data.nbytes for matrix in matrices) < 1.04 * stored


@pytest.mark.parametrize("method", ["gptq int4, zeros, act-order", "modelopt nvfp4", "fp8 by block"])
def test_rounded_activations_stay_near_transformers_and_keep_their_bits_in_any_batch(plain, tmp_path, method):
    quantized, dequantized = save_quantized(plain, tmp_path, *METHODS[method])
    options = {"dtype": "auto", "kv_cache_dtype": "float32", "logits": True} | SHARDS
    together = generate(quantized, PROMPTS, max_num_batched_tokens=37, **options)
    alone = generate(quantized, PROMPTS, max_num_seqs=1, speculate="off", **options)
    for ours, other in zip(together, alone, strict=True):
        assert torch.equal(ours.outputs[0].generation_logits, other.outputs[0].generation_logits)
    gaps, rounding = (compare_logits(load(each), together)[1] for each in (dequantized, plain))
    assert gaps.max() < TOLERANCE if method == "fp8 by block" else gaps.median() < rounding.median() / 5


@pytest.mark.parametrize("options", [{}, SHARDS], ids=["whole", "shards"])
def test_experts_that_each_have_their_own_order_stay_quantized(tmp_path, caplog, options):
    def write(weight):  # the files' tensors come sorted, so an expert's three projections come together
        tensors, product = METHODS["gptq int4, zeros, act-order"][1](weight[:, (order := next(orders)(weight))])
        return shuffle_gptq(tensors, order.argsort()), product[:, order.argsort()]

    orders = (partial(random_order, seed=number // 3) for number in itertools.count())
    config, plain = METHODS["gptq int4, zeros, act-order"][0], save_case(tmp_path / "plain", "mixtral")
    assert_matches(*save_quantized(plain, tmp_path, config, write, lambda layer: ".experts." in layer), **options)
    assert "is dequantized" not in caplog.text


def random_order(weight, seed):
    return torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))


def shuffle_gptq(tensors, order):
    """Input i of the result is input order[i] of these four-bit tensors."""
    values = (tensors["qweight"][:, None] >> 4 * torch.arange(8)[:, None] & 15).flatten(0, 1)
    return tensors | {"qweight": pack(values[order], 4, 0), "g_idx": tensors["g_idx"][order]}


def test_a_quantized_embedding_and_head_beside_plain_layers(plain, tmp_path):
    def chosen(layer):
        return layer.endswith(("embed_tokens", "lm_head", "k_proj", "up_proj"))

    assert_matches(*save_quantized(plain, tmp_path, *METHODS["packed int8 by channel, zeros"], chosen))


@pytest.mark.parametrize("names", [("packed int4", "packed int8 by channel, zeros", "compressed fp8 by block"), None])
def test_layers_of_several_precisions(plain, tmp_path, names):
    methods = [METHODS[name] for name in names] if names else [gptq(4, 32), gptq(8, 32), gptq(4, -1)]
    if names:
        groups = {str(number): own["config_groups"]["group_0"] for number, (own, _) in enumerate(methods)}
        config = methods[0][0] | {"format": "mixed-precision", "config_groups": groups}
    else:
        config = methods[0][0] | {"dynamic": {".*v_proj": {"bits": 8}, ".*up_proj": {"group_size": -1}, "-:.*k_": {}}}
    folders = save_quantized(plain, tmp_path, config, methods[0][1], lambda layer: layer.endswith("q_proj"))
    quantize_layers(*folders, methods[1][1], lambda layer: layer.endswith("v_proj"))
    quantize_layers(*folders, methods[2][1], lambda layer: layer.endswith("up_proj"))
    assert_matches(*folders)


LAYERS = {"a.q_proj": {"quant_algo": "FP8"}, "a.up_proj": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
MIXED = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": LAYERS}


@pytest.mark.parametrize(
    ("config", "apart"),
    [
        (None, {"producer": {"name": "modelopt"}, "quantization": MIXED}),
        ({"quant_algo": "MIXED_PRECISION", "kv_cache_scheme": "FP8"}, {"quantization": MIXED}),
        (MIXED | {"quant_method": "modelopt_mixed"}, None),
        (MIXED | {"quant_method": "fp8", "fmt": "e4m3"}, None),
    ],
    ids=["apart", "in both", "another name", "left over"],
)
def test_modelopts_mixed_precision_wherever_its_settings_are(plain, tmp_path, config, apart):
    folders = save_quantized(plain, tmp_path, config, METHODS["modelopt fp8"][1], lambda name: name.endswith("q_proj"))
    quantize_layers(*folders, write_nvfp4, lambda layer: layer.endswith(("up_proj", "lm_head")))
    if apart:
        (folders[0] / "hf_quant_config.json").write_text(json.dumps(apart))
    assert_matches(*folders)


def test_nvfp4_in_groups_of_32(tmp_path):
    plain, write = save_llama(tmp_path / "plain", intermediate_size=96), partial(write_nvfp4, group=32)
    assert_matches(*save_quantized(plain, tmp_path, modelopt("W4A8_NVFP4_FP8"), write))


@pytest.mark.parametrize(("cache", "scales"), [("FP8", {(0, "k"): 0.5}), ("NVFP4_AFFINE", {})])
def test_modelopts_scales_serve_only_the_cache_that_they_are_for(plain, tmp_path, cache, scales):
    folder, _ = save_quantized(plain, tmp_path, modelopt("NVFP4", kv_cache_quant_algo=cache), write_nvfp4)
    with edited_weights(folder) as tensors:
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.5)
    assert open_source(folder).cache_scales == scales


def test_the_state_of_modelopts_quantizers_is_ignored_unless_it_changes_inputs(plain, tmp_path):
    quantized, dequantized = save_quantized(plain, tmp_path, *METHODS["modelopt nvfp4"])
    layer = DOWN.removesuffix(".weight")
    with edited_weights(quantized) as tensors:
        for state in ("weight_quantizer._double_scale", "weight_quantizer._scale", "input_quantizer._amax"):
            tensors[f"{layer}.{state}"] = torch.tensor(3.0)
    assert_matches(quantized, dequantized)
    with edited_weights(quantized) as tensors:
        tensors[f"{layer}.input_quantizer._pre_quant_scale"] = torch.ones(176)
    assert_refused(quantized, "_pre_quant_scale")


def test_older_gptq_files_have_no_g_idx_and_biases_of_zeros(plain, tmp_path):
    quantized, dequantized = save_quantized(plain, tmp_path, *METHODS["gptq int4"])
    with edited_weights(quantized) as tensors:
        for layer in filter(is_projection, {name.rpartition(".")[0] for name in tensors}):
            del tensors[f"{layer}.g_idx"]
            tensors.setdefault(f"{layer}.bias", torch.zeros(tensors[f"{layer}.scales"].shape[1]))
    assert_matches(quantized, dequantized)


def test_groups_too_small_to_keep_are_widened(plain, tmp_path):
    folders = save_quantized(plain, tmp_path, *awq(12))
    assert open_source(folders[0]).format_of(DOWN, transposed=False) is None
    assert_matches(*folders)


@pytest.mark.parametrize(
    ("method", "dtype", "kind"),
    [
        ("awq", torch.float16, "awq-int4"),
        ("gptq int8, zeros", torch.bfloat16, "gptq-int8"),
        ("fbgemm", torch.bfloat16, "fp8"),
    ],
)
def test_it_names_its_kind_and_widens_to_the_other_weights_type(tmp_path, method, dtype, kind):
    plain = save_llama(tmp_path / "plain", dtype=dtype, vocab_size=4000)
    source = open_source(save_quantized(plain, tmp_path, *METHODS[method])[0], None)
    assert (source.kind, source.dtype, source.dtype_of(DOWN, (64, 112))) == (kind, dtype, dtype)
    assert kind.endswith(source.format.kind)
