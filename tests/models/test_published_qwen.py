"""Qwen3.5 and Qwen3-Next in the layouts and spellings in which they were published, against transformers."""

import shutil
from functools import partial

import pytest
import torch
import transformers

from headlong import LLM
from headlong.kernels.cpu import CpuKernels
from headlong.layers.weights import Weights
from headlong.loader.checkpoint import open_checkpoint
from headlong.loader.config import read_config
from headlong.loader.files import read_json
from headlong.loader.filling import fill
from headlong.models.base import Lengths
from tests.families import CASES, FULL, LINEAR, rename_tensors, save_case
from tests.features.oracle import EXACT, complete, gap_to, greedy
from tests.models.oracle import PROMPTS, TOLERANCE, assert_refused, assert_same_logits, load
from tests.models.quantized_files import awq, save_quantized, write_fp8, write_gptq
from tests.tiny import edit_json, edited_weights, save_lora, save_model

ROPE = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "rope_type": "default", "rope_theta": 10000000}
ROPE |= {"partial_rotary_factor": 0.25}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}  # as the model cards have it
TEXT = {
    "attn_output_gate": True,
    "dtype": "bfloat16",
    "full_attention_interval": 4,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": ROPE,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
VISION |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}


def save_multimodal(folder, case, *, tied=False, **changes):
    """In bfloat16, but for `A_log` and the delta layers' norms, and with fused experts."""
    text = CASES[case] | TEXT | changes | ({"tie_word_embeddings": True} if tied else {})
    architecture = text.pop("architecture").replace("CausalLM", "ConditionalGeneration")
    save_model(folder, architecture, text_config=text, vision_config=VISION, tie_word_embeddings=tied)
    stored = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32).state_dict()
    with edited_weights(folder) as tensors:
        tensors.clear()
        for name, x in stored.items():
            if not (tied and name == "lm_head.weight"):
                tensors[name] = x if name.endswith(("A_log", "linear_attn.norm.weight")) else x.bfloat16()
        assert "model.language_model.norm.weight" in tensors and "model.visual.pos_embed.weight" in tensors
    text |= {"model_type": f"{case}_text"}
    if case.endswith("moe"):
        del text["intermediate_size"]
    edit_json(folder / "config.json", drop=["dtype"], text_config=text)
    return folder


def declare(folder, kernels, **settings):
    family, config = read_config(folder)
    source = open_checkpoint(folder, family, config, None)
    return family(config, Weights(source, kernels, **settings), Lengths(64, 64)), source


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_multimodal(tmp_path_factory.mktemp("dense"), "qwen3_5", tied=True, output_gate_type="swish")


def test_a_small_model_with_a_tied_head(dense):
    assert_same_logits(dense)


def test_a_fine_tune_that_transformers_saved_with_a_repeated_prefix(dense, tmp_path):
    shutil.copytree(dense, tmp_path, dirs_exist_ok=True)
    rename_tensors(tmp_path, "model.language_model.", "model." + "language_model." * 3)
    rename_tensors(tmp_path, "model.visual.", "model.language_model.visual.")
    assert_same_logits(tmp_path, PROMPTS[1:2], model=load(dense))


def test_float32_vectors_are_not_rounded_to_the_dtype_of_the_weights(dense):
    model, source = declare(dense, CpuKernels(1), dtype=torch.bfloat16)
    fill(model.parameters, source)
    ours, theirs = model.layers[0].sublayers[0][1], load(dense).model.layers[0].linear_attn
    assert torch.equal(ours.recurrence.rates, theirs.A_log.exp()) and torch.equal(
        ours.norm.norm.weight, theirs.norm.weight
    )


def test_a_model_with_fused_experts_and_yarn(tmp_path):
    save_multimodal(tmp_path, "qwen3_5_moe", rope_parameters=ROPE | YARN)
    assert_same_logits(tmp_path, max_model_len=2048, numa_shards=2, threads=2)


@pytest.mark.parametrize("scaling", [None, YARN], ids=["plain", "yarn"])
def test_qwen3_next(tmp_path, scaling):
    save_case(tmp_path, "qwen3_next", layer_types=TEXT["layer_types"], mlp_only_layers=[])
    settings = {"full_attention_interval": 4, "partial_rotary_factor": 0.25, "rope_theta": 10000000}
    settings |= {"rope_scaling": scaling, "torch_dtype": "float32", "use_sliding_window": False}
    edit_json(tmp_path / "config.json", drop=["rope_parameters", "layer_types", "dtype"], **settings)
    assert_same_logits(tmp_path)


def test_the_eos_of_the_text_config_ends_an_output(dense, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(dense / "model.safetensors")  # and there is no generation config
    config, eos = read_json(dense / "config.json"), int(load(dense)(torch.tensor(PROMPTS[1:2])).logits[0, -1].argmax())
    (tmp_path / "config.json").write_text("{}")
    edit_json(tmp_path / "config.json", **config | {"text_config": config["text_config"] | {"eos_token_id": eos}})
    with LLM(tmp_path, **EXACT) as llm:
        [output] = complete(llm, PROMPTS[1], greedy())
    assert (output.token_ids, output.finish_reason) == ([eos], "stop")


@pytest.mark.parametrize("kind", ["ConditionalGeneration", "CausalLM"])
def test_an_adapter_that_was_trained_with_or_without_the_vision_tower(dense, tmp_path, kind):
    model = getattr(transformers, f"Qwen3_5For{kind}").from_pretrained(dense, dtype=torch.float32)
    tuned = save_lora(model, tmp_path)
    with LLM(dense, **EXACT) as llm:
        [output] = complete(llm, PROMPTS[1], greedy(5, return_generation_logits=True), lora=tmp_path)
    assert gap_to(tuned, PROMPTS[1], output) < TOLERANCE < gap_to(model, PROMPTS[1], output) / 30


@pytest.mark.parametrize(
    "changes", [{"attn_output_gate": False}, {"output_gate_type": "sigmoid"}, {"norm_topk_prob": False}], ids=str
)
def test_a_setting_that_is_not_implemented_is_refused(dense, tmp_path, changes):
    text = read_json(dense / "config.json")["text_config"] | changes
    (tmp_path / "config.json").write_text('{"architectures": ["Qwen3_5MoeForConditionalGeneration"]}')
    edit_json(tmp_path / "config.json", text_config=text)
    assert_refused(tmp_path, *changes)


def is_large(layer):
    return layer.endswith(("_proj", "in_proj_qkv", "in_proj_z", "in_proj_qkvz")) and "visual" not in layer


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_per_tensor": False, "act_per_tensor": False}
FP8 |= {"weight_block_size": [32, 32], "modules_to_not_convert": ["lm_head"]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": True, "desc_act": False}
GPTQ |= {"dynamic": {"lm_head": {}, "-:.*attn.*": {}, "-:.*mtp.*": {}}, "modules_to_not_convert": []}
QUANTIZED = {
    "fp8": (FP8, partial(write_fp8, block=(32, 32), name="weight_scale_inv")),
    # Its zeros are stored as in gptq_v2, which the config does not say.
    "gptq": (GPTQ, partial(write_gptq, bits=4, group=16, symmetric=True, scattered=False, v2=True)),
    "awq": awq(16),
}


@pytest.mark.parametrize("method", QUANTIZED)
def test_quantized(dense, tmp_path, method):
    quantized, dequantized = save_quantized(dense, tmp_path, *QUANTIZED[method], is_large)
    assert_same_logits(quantized, PROMPTS[1:2], model=load(dequantized))


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_next"])
def test_the_small_delta_projections_do_not_get_the_large_ones_dequantized(tmp_path, case):
    folder, _ = save_quantized(save_case(tmp_path / "plain", case), tmp_path, *QUANTIZED["fp8"], is_large)
    model, _ = declare(folder, CpuKernels(1))
    delta, attention = (block.sublayers[0][1] for block in model.layers[:2])
    assert [(own.stop, piece.kind) for own, piece in delta.in_proj.weight.pieces] == [(320, "fp8"), (328, None)]
    assert attention.qkv_proj.weight.kind == "fp8"
