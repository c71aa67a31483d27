"""DeepSeek's FP8 checkpoints, in which each block of 128 by 128 weights has a scale."""

import itertools
import json
import shutil

import pytest
import safetensors.torch
import torch

from tests.families import save_case
from tests.models.oracle import PROMPTS, assert_refused, assert_same_logits, compare_logits, generate, load
from tests.tiny import edit_json, edited_weights

FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
# Every matrix has several blocks each way, and the last of them is partial.
SIZES = {"hidden_size": 160, "intermediate_size": 272, "moe_intermediate_size": 136, "num_hidden_layers": 2}
SIZES |= {"q_lora_rank": 136, "kv_lora_rank": 144, "v_head_dim": 40}
WEIGHT = "model.layers.1.mlp.experts.5.down_proj.weight"
SCALE = f"{WEIGHT}_scale_inv"


def quantize(weight, generator):
    """Returns the FP8 values, their scales and what the two stand for. The scales differ widely between blocks."""
    rows, columns = weight.shape
    scales = weight.abs().max() / 448 * (1 + 7 * torch.rand(-(-rows // 128), -(-columns // 128), generator=generator))
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """An FP8 folder, and transformers' model of its dequantized weights. As published, the rest is in bfloat16."""
    plain = save_case(tmp_path_factory.mktemp("plain"), "deepseek_v3", dtype=torch.bfloat16, **SIZES)
    folder = shutil.copytree(plain, tmp_path_factory.mktemp("fp8"), dirs_exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    with edited_weights(plain) as dequantized, edited_weights(folder) as tensors:
        for name in sorted(name for name in tensors if "_proj" in name):
            tensors[name], tensors[f"{name}_scale_inv"], dequantized[name] = quantize(tensors[name].float(), generator)
    edit_json(folder / "config.json", quantization_config=FP8)
    return folder, load(plain)


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint[0], tmp_path / "model")


def test_it_matches_transformers_on_the_dequantized_weights(checkpoint):
    assert_same_logits(checkpoint[0], model=checkpoint[1])


def test_shards_that_part_weights_from_their_scales(checkpoint, folder):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    weight_map = dict(zip(sorted(tensors), itertools.cycle(shards)))
    for shard in shards:
        safetensors.torch.save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same_logits(folder, model=checkpoint[1])


@pytest.mark.parametrize(("options", "tolerance"), [({}, 0.2), ({"quantization": "int8"}, 0.8)], ids=str)
def test_lower_precisions_stay_close(checkpoint, options, tolerance):
    _, gaps = compare_logits(checkpoint[1], generate(checkpoint[0], PROMPTS, logits=True, dtype="auto", **options))
    assert 1e-4 < gaps.median() < tolerance


@pytest.mark.parametrize(
    ("name", "tensor", "causes"),
    [
        (SCALE, None, [SCALE, "missing"]),
        (SCALE, torch.ones(1, 2), [SCALE, "[1, 2]"]),
        (WEIGHT, torch.ones(160, 136), [SCALE]),
    ],
    ids=["missing", "misshapen", "beside a weight that is not FP8"],
)
def test_a_bad_scale(folder, name, tensor, causes):
    with edited_weights(folder) as tensors:
        del tensors[name]
        if tensor is not None:
            tensors[name] = tensor
    assert_refused(folder, *causes)


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        (None, "F8_E4M3"),
        (FP8 | {"quant_method": "fbgemm_fp8"}, "weight_scale_inv has the shape"),
        ({"quant_method": "gptq", "bits": 4}, "F8_E4M3"),
        (FP8 | {"weight_block_size": None}, "quantization_config implies [1, 1]"),
        (FP8 | {"weight_block_size": [128, 0]}, "weight_block_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_quantization_config(folder, quantization, cause):
    edit_json(folder / "config.json", quantization_config=quantization)
    assert_refused(folder, cause)
