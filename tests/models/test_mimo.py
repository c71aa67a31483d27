"""MiMo-V2-Flash as Xiaomi published it."""

import shutil

import pytest
import torch

from headlong import LLM
from tests.families import FULL, SLIDING, save_case
from tests.features.oracle import EXACT, complete, greedy
from tests.learned import save_pair
from tests.models.oracle import PROMPTS, assert_refused, assert_same_logits, load
from tests.models.quantized_files import write_fp8
from tests.tiny import edit_json, edited_weights

PUBLISHED = {
    "drop": ["layer_types", "mlp_layer_types", "rope_parameters", "rms_norm_eps"],
    "add_full_attention_sink_bias": False,
    "add_swa_attention_sink_bias": True,
    "attention_chunk_size": 23,
    "hybrid_layer_pattern": [0, 1, 1],
    "layernorm_epsilon": 1e-5,
    "moe_layer_freq": [0, 1, 1],
    "n_shared_experts": None,
    "partial_rotary_factor": 0.334,
    "rope_theta": 5000000,
    "routed_scaling_factor": None,
    "scoring_func": "sigmoid",
    "sliding_window": 23,
    "sliding_window_size": 23,
    "swa_head_dim": 48,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_rope_theta": 10000,
    "swa_v_head_dim": 32,
    "topk_method": "noaux_tc",
}


def test_the_published_spelling(tmp_path):
    edit_json(save_case(tmp_path, "mimo") / "config.json", **PUBLISHED)
    assert_same_logits(tmp_path)


def test_xiaomis_config_class_saves_only_the_full_layers_rope(tmp_path):
    partial = {"rope_type": "default", "partial_rotary_factor": 0.334}
    ropes = {FULL: partial | {"rope_theta": 700.0}, SLIDING: partial | {"rope_theta": 90.0}}
    model = load(save_case(tmp_path, "mimo", rope_parameters=ropes))
    edit_json(tmp_path / "config.json", **PUBLISHED | {"rope_parameters": ropes[FULL], "swa_rope_theta": 90})
    assert_same_logits(tmp_path, PROMPTS[1:2], model=model)


def test_xiaomis_lists_and_epsilon_are_read_though_transformers_ignores_them(tmp_path):
    types = {"layer_types": ["sliding_attention", "full_attention", "full_attention"], "rms_norm_eps": 0.1}
    model = load(save_case(tmp_path, "mimo", **types, mlp_layer_types=["sparse", "dense", "sparse"]))
    lists = {"hybrid_layer_pattern": [1, 0, 0], "moe_layer_freq": [1, 0, 1], "layernorm_epsilon": 0.1}
    edit_json(tmp_path / "config.json", **PUBLISHED | lists)
    assert_same_logits(tmp_path, model=model)


@pytest.mark.parametrize("numa_shards", [1, 2])
def test_fp8_blocks_that_run_on_from_each_heads_keys_into_its_values(tmp_path, numa_shards):
    """A head's 48 + 32 rows make three blocks of 32. k_proj stores the scales of two, and v_proj of the third."""
    plain, home = save_case(tmp_path / "plain", "mimo"), "model.layers.0.self_attn"
    folder = shutil.copytree(plain, tmp_path / "fp8")
    with edited_weights(plain) as exact, edited_weights(folder) as stored:
        keys, values = (exact[f"{home}.{part}_proj.weight"].unflatten(0, (2, -1)) for part in "kv")
        heads, products = zip(*(write_fp8(own, (32, 32)) for own in torch.cat([keys, values], 1)), strict=True)
        for part, rows, blocks in ("k", slice(48), slice(2)), ("v", slice(48, None), slice(2, None)):
            name = f"{home}.{part}_proj.weight"
            exact[name] = torch.cat([product[rows] for product in products])
            stored[name] = torch.cat([head["weight"][rows] for head in heads])
            stored[f"{name}_scale_inv"] = torch.cat([head["weight_scale"][blocks] for head in heads])
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert_same_logits(folder, PROMPTS[1:2], model=load(plain), numa_shards=numa_shards)
    with edited_weights(folder) as stored:
        stored[f"{home}.k_proj.weight_scale_inv"] = torch.ones(5, 2)
    assert_refused(folder, "k_proj.weight_scale_inv", "[3, 2]")


def test_its_mtp_layer_drafts_by_default(tmp_path):
    _, options = save_pair(tmp_path, "mimo mtp")
    with LLM(options["model"], **EXACT, num_speculative_tokens=4) as llm:
        complete(llm, [1, 2, 3], greedy(30, speculate="draft"))
        assert llm.stats().draft_tokens > 0
