"""Experts that are stored in 3-D tensors, as transformers holds them in memory."""

from functools import partial

import msgspec
import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from headlong import ModelError
from headlong.loader.checkpoint import SafetensorsCheckpoint, StateDict
from headlong.types.quantization import Mxfp4, Quantization
from tests.families import save_case
from tests.models.oracle import assert_refused, assert_same_logits, load
from tests.models.quantized_files import METHODS, write_fp8
from tests.models.test_refill import SHARDS, assert_refills, retrained
from tests.tiny import edit_json, edited_weights

EXPERTS = "model.layers.1.mlp.experts"


def fuse_experts(folder):
    """Returns transformers' model, whose state dict the checkpoint then is."""
    model = load(folder)
    with edited_weights(folder) as tensors:
        tensors.clear()
        tensors |= model.state_dict()
        assert tensors[f"{EXPERTS}.gate_up_proj"].ndim == 3
    return model


@pytest.mark.parametrize(("name", "options"), [("qwen3_moe", SHARDS), ("mixtral", {})], ids=str)
def test_in_a_checkpoint(tmp_path, name, options):
    assert_same_logits(tmp_path, model=fuse_experts(save_case(tmp_path, name)), **options)


@pytest.mark.parametrize("width", [24, 32, 64])  # at the last two, one of the stacks is square
def test_turned_as_qwen3_vl_was_published(tmp_path, width):
    model = fuse_experts(save_case(tmp_path, "qwen3_moe", moe_intermediate_size=width))
    with edited_weights(tmp_path) as tensors:
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if tensor.ndim == 3}
    assert_same_logits(tmp_path, model=model)


def test_in_a_trainers_state_dict(tmp_path):
    second = retrained(first := save_case(tmp_path / "model", "qwen3_moe"))
    assert_refills(first, second, StateDict(load(second).state_dict()))


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("gate_up_proj", (10, 64, 96), "gate_up_proj[0, 0:32] has the shape [32, 96]"),
        ("gate_up_proj", (10, 95, 64), "not that of fused experts"),
        ("down_proj", (11, 64, 48), "no place for the tensor model.layers.1.mlp.experts.down_proj[10"),
        ("3.up_proj.weight", (48, 64), "gate_up_proj repeats"),
    ],
)
def test_a_bad_tensor_is_refused_by_its_stored_name(tmp_path, name, shape, cause):
    fuse_experts(save_case(tmp_path, "qwen3_moe"))
    with edited_weights(tmp_path) as tensors:
        tensors[f"{EXPERTS}.{name}"] = torch.zeros(shape)
    assert_refused(tmp_path, cause)


def quantize_stack(name, stack, write):
    """Returns its tensors, under the names that transformers and ModelOpt give them, and what they stand for."""
    members, products = zip(*map(write, stack), strict=True)
    suffixes = {"weight": "", "weight_scale_inv": "_scale_inv"}
    tensors = {
        name + suffixes.get(leaf, f"_{leaf}"): torch.stack([each[leaf] for each in members]) for leaf in members[0]
    }
    return tensors, torch.stack(products)


BY_EXPERT = partial(write_fp8, name="weight_scale_inv", extras=["activation_scale"])  # as Mistral 4 has it
STACKED = METHODS | {"fp8 by expert": (METHODS["fp8 by tensor, static"][0], BY_EXPERT)}


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [("qwen3_moe", "fp8 by block", SHARDS), ("mixtral", "fp8 by expert", {}), ("qwen3_moe", "modelopt nvfp4", {})],
    ids=str,
)
def test_quantized(tmp_path, name, method, options):
    """One block of 32 outputs holds both gates and ups."""
    model, (config, write) = fuse_experts(save_case(tmp_path, name)), STACKED[method]
    with edited_weights(tmp_path) as tensors:
        for stack_name, stack in model.state_dict().items():
            if stack.ndim == 3:
                own, product = quantize_stack(stack_name, stack, write)
                tensors |= own
                stack.copy_(product)
    edit_json(tmp_path / "config.json", quantization_config=config)
    assert_same_logits(tmp_path, model=model, **options)


def test_turned_and_in_fp8(tmp_path):
    model, (config, write) = fuse_experts(save_case(tmp_path, "qwen3_moe")), METHODS["fp8 by block"]
    with edited_weights(tmp_path) as tensors:
        for stack_name, stack in model.state_dict().items():
            if stack.ndim == 3:
                own, product = quantize_stack(stack_name, stack, write)
                tensors |= {name: tensor.mT.contiguous() for name, tensor in own.items()}
                stack.copy_(product)
    edit_json(tmp_path / "config.json", quantization_config=config)
    assert_same_logits(tmp_path, model=model)


def open_interleaved(folder, tensors, config):
    safetensors.torch.save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    return SafetensorsCheckpoint(folder, scales=config, widened=torch.float32, interleaved=True)


def gpt_oss_blocks(name):
    blocks, scales = torch.randint(256, (3, 48, 2, 16)).byte(), torch.randint(115, 130, (3, 48, 2)).byte()
    stack = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, Mxfp4(), stack


def gpt_oss_floats(name):
    return {name: (stack := torch.randn(3, 64, 48))}, None, stack


def gpt_oss_nvfp4(name):
    """ModelOpt packs along the inputs, and then transposes values and scales back."""
    config, write = METHODS["modelopt nvfp4"]
    tensors, stack = quantize_stack(name, torch.randn(3, 48, 64), write)
    return (
        {name: x.mT if x.ndim == 3 else x for name, x in tensors.items()},
        msgspec.convert(config, Quantization),
        stack.mT,
    )


@pytest.mark.parametrize("make", [gpt_oss_blocks, gpt_oss_floats, gpt_oss_nvfp4])
@pytest.mark.parametrize(
    ("stored", "parts"),
    [("gate_up", {"gate": slice(0, 48, 2), "up": slice(1, 48, 2)}), ("down", {"down": slice(48)})],
    ids=["gate_up", "down"],
)
def test_gpt_osss_layout(tmp_path, make, stored, parts):
    torch.manual_seed(0)
    (tensors, config, stack), biases = make(f"{EXPERTS}.{stored}_proj"), torch.randn(3, 48)
    source = open_interleaved(tmp_path, tensors | {f"{EXPERTS}.{stored}_proj_bias": biases}, config)
    for part, outputs in parts.items():
        layer, weight = f"{EXPERTS}.2.{part}_proj", stack[2].T[outputs]
        assert torch.equal(
            source.read(f"{layer}.weight", weight.shape, (slice(3, 20), slice(5, 40))), weight[3:20, 5:40]
        )
        assert torch.equal(source.read(f"{layer}.bias", weight.shape[:1]), biases[2, outputs])
        assert bool(source.format_of(f"{layer}.weight", transposed=False)) == bool(config)


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        ("scales", lambda scales: scales[1:], "has 3 experts"),
        ("scales", lambda scales: scales[..., 1:], "implies"),
        ("blocks", lambda blocks: blocks[:, 1:], "not that of fused experts"),
        ("blocks", lambda blocks: blocks.flatten(2), "not that of fused experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_blocks_that_do_not_fit_are_refused(tmp_path, suffix, damage, cause):
    tensors, config, _ = gpt_oss_blocks(name := f"{EXPERTS}.gate_up_proj")
    with pytest.raises(ModelError, match=cause):
        open_interleaved(tmp_path, tensors | {f"{name}_{suffix}": damage(tensors[f"{name}_{suffix}"])}, config)
