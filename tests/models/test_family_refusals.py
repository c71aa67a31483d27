"""A checkpoint that would load as something slightly different is refused by name."""

import functools
import shutil

import pytest
import torch

from tests.families import CASES, FULL, SLIDING, YARN, longrope_factors, rope, save_case
from tests.models.oracle import assert_refused
from tests.tiny import edit_json, edited_weights

MLA, MOE = "model.layers.1.self_attn.", "model.layers.2.mlp."
GEMMA3_TEXT = CASES["gemma3 multimodal"]["text_config"]
MUSE_TEXT = CASES["muse_glimmer"]["text_config"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return functools.cache(lambda case: save_case(tmp_path_factory.mktemp("case"), case))


@pytest.fixture
def folder(original, case, tmp_path):
    return shutil.copytree(original(case), tmp_path / "model")


@pytest.mark.parametrize(
    ("case", "name", "shape", "cause"),
    [
        ("deepseek_v3", MOE + "experts.11.up_proj.weight", None, "missing"),
        ("deepseek_v3", MOE + "experts.7.down_proj.weight", (48, 64), "[48, 64]"),
        ("deepseek_v3", MOE + "experts.12.up_proj.weight", (48, 64), "no place"),
        ("deepseek_v3", MOE + "shared_experts.up_proj.weight", (96, 64), "[96, 64]"),
        ("deepseek_v3", MOE + "gate.weight", (13, 64), "[13, 64]"),
        ("deepseek_v3", MOE + "gate.e_score_correction_bias", None, "missing"),
        ("deepseek_v2", MOE + "gate.e_score_correction_bias", (12,), "no place"),
        ("deepseek_v3", MLA + "kv_a_layernorm.weight", None, "missing"),
        ("deepseek_v3", MLA + "kv_b_proj.weight", (256, 32), "[256, 32]"),
        ("deepseek_v3", MLA + "q_proj.weight", (192, 64), "no place"),
        ("deepseek_v3", "model.layers.4.enorm.weight", (64,), "no place"),  # beyond num_nextn_predict_layers
        ("mixtral", "model.layers.1.block_sparse_moe.experts.4.w3.weight", None, "missing"),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias", None, "missing"),
        ("qwen3", "model.layers.0.self_attn.k_norm.weight", (64,), "[64]"),
        ("gemma3 multimodal", "language_model.model.layers.5.mlp.up_proj.weight", (112, 64), "no place"),
        ("phi3", "model.layers.0.self_attn.qkv_proj.weight", (192, 64), "[192, 64]"),
        ("gpt2", "transformer.h.0.attn.c_attn.weight", (192, 64), "[192, 64]"),
        ("gpt2", "transformer.h.2.attn.c_attn.bias", (192,), "no place"),  # it ends much as the unused masks do
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor(folder, name, shape, cause):
    with edited_weights(folder) as tensors:
        if shape is None:
            del tensors[name]
        else:
            tensors[name] = torch.zeros(shape)
    assert_refused(folder, name, cause)


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("deepseek_v2", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v2", {"scoring_func": "tanh"}, "scoring_func"),
        ("deepseek_v2", {"topk_method": "random"}, "topk_method"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 5}, "n_group"),
        ("deepseek_v2", {"num_experts_per_tok": 13}, "num_experts_per_tok"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"scoring_func": "tanh"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "random"}, "topk_method"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"topk_group": 5}, "topk_group"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "num_experts_per_tok"),  # the chosen groups hold 6
        ("deepseek_v3", rope("yarn", **YARN, stretch=2.0), "stretch"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("qwen3_moe", {"num_experts_per_tok": 11}, "num_experts_per_tok"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64, "local_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3_moe", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ("qwen2", rope(mrope_section=[2, 3, 3]), "mrope_section"),
        ("qwen3", {"layer_types": [FULL, "linear_attention"]}, "layer_types"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5.0}}, "gate_lower_bound"),
        ("kimi_linear", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        (
            "kimi_linear",
            {"layer_types": None, "linear_attn_config": {"kda_layers": [1, 2], "full_attn_layers": [2]}},
            "kda_layers",
        ),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu"),
        ("lfm2", {"attention_bias": True}, "attention_bias"),
        ("lfm2", {"layer_types": [SLIDING] * 4}, "layer_types"),
        ("lfm2_moe", {"layer_types": None}, "layer_types"),
        ("lfm2_moe", {"num_experts_per_tok": 11}, "num_experts_per_tok"),
        ("lfm3", {"sliding_window": None}, "sliding_window"),
        ("lfm3", rope(), "rope_parameters"),
        ("gemma4", rope(), "rope_parameters"),
        ("gemma4", {"rope_parameters": {FULL: {}, "rope_type": "linear"}}, "rope_parameters"),
        ("lfm3", {"rope_parameters": {FULL: {"rope_type": "yarn", "partial_rotary_factor": 0.5}}}, "partial_rotary"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"layer_types": [SLIDING, FULL]}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"layer_types": [SLIDING] * 4 + ["chunked_attention"]}, "layer_types"),
        ("gemma3", {"rope_parameters": {SLIDING: {"rope_type": "default"}, FULL: {"rope_type": "spiral"}}}, "spiral"),
        (
            "gemma3 multimodal",
            {"text_config": GEMMA3_TEXT | {"attn_logit_softcapping": 50.0}},
            "attn_logit_softcapping",
        ),
        ("phi3", rope("longrope", **longrope_factors(8) | {"long_factor": [1.0] * 7}), "long_factor"),
        ("phi3", rope("longrope", **longrope_factors(8) | {"short_factor": [1.0]}), "short_factor"),
        ("granite", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite", {"mamba_n_groups": 3}, "mamba_n_groups"),
        ("granite", {"num_experts_per_tok": 0}, "num_experts_per_tok"),
        ("granite", {"time_step_limit": [0, {"__float__": "NaN"}]}, "time_step_limit"),
        ("nemotron_h", {"sliding_window": 16}, "sliding_window"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M-*MG"}, "layers_block_type"),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        ("nemotron_h", {"n_group": 4}, "n_group"),
        ("nemotron_h", {"moe_latent_size": 24, "mlp_bias": True}, "mlp_bias"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ("laguna", {"gating": False}, "gating"),
        ("laguna", {"moe_apply_router_weight_on_input": True}, "moe_apply_router_weight_on_input"),
        ("laguna", {"swa_attention_sink_enabled": True}, "swa_attention_sink_enabled"),
        ("laguna", {"num_attention_heads_per_layer": [4, 5, 4]}, "num_attention_heads_per_layer"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("mistral", rope(llama_4_scaling_beta=0.1), "llama_4_scaling_beta"),
        ("muse_glimmer", {"text_config": MUSE_TEXT | {"layer_rope_theta": [1e5] * 5}}, "layer_rope_theta"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "activation_function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_is_not_implemented(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, "config.json", cause)
