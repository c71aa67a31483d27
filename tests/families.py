"""Tiny models of every family. Each case is a set of keywords for `save_model`."""

from tests.tiny import LLAMA, edited_weights, save_model

WINDOW = 24  # more than a CPU's page, and no multiple of it
ODD_SIZES = {"hidden_size": 54, "intermediate_size": 75, "num_attention_heads": 3, "num_key_value_heads": 1}
SLIDING, FULL, LINEAR, CONV = "sliding_attention", "full_attention", "linear_attention", "conv"
YARN = {"factor": 8.0, "original_max_position_embeddings": 64, "mscale": 0.6, "mscale_all_dim": 0.2}


def rope(kind="default", theta=1000.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def longrope_factors(pairs):
    return {"short_factor": [1 + i / 8 for i in range(pairs)], "long_factor": [1.5 + i for i in range(pairs)]}


def with_vision(text):
    """A multimodal Gemma 3 around the settings of a text model."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return {
        "architecture": "Gemma3ForConditionalGeneration",
        "text_config": {key: value for key, value in text.items() if key != "architecture"},
        "vision_config": vision | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    }


def within(architecture, text, model_type, vision, **outer):
    """Another multimodal model around the settings of a text model."""
    text = {key: value for key, value in text.items() if key != "architecture"} | {"model_type": model_type}
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2} | vision
    outer = {"text_config": text, "vision_config": vision, "tie_word_embeddings": False} | outer
    return {"architecture": architecture} | outer


_DEEPSEEK = LLAMA | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 48,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_ODD_DEEPSEEK = ODD_SIZES | {
    "num_key_value_heads": 3,
    "q_lora_rank": 21,
    "kv_lora_rank": 26,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 17,
    "moe_intermediate_size": 23,
}
_V2 = _DEEPSEEK | {"architecture": "DeepseekV2ForCausalLM", "topk_method": "group_limited_greedy"}
_V3 = _DEEPSEEK | {"architecture": "DeepseekV3ForCausalLM", "n_shared_experts": 1}
_QWEN2 = LLAMA | {"architecture": "Qwen2ForCausalLM"}
_QWEN3 = LLAMA | {"architecture": "Qwen3ForCausalLM", "head_dim": 32}
_QWEN_WINDOW = {"num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": WINDOW}
_QWEN3_MOE = _QWEN3 | {
    "architecture": "Qwen3MoeForCausalLM",
    "moe_intermediate_size": 48,
    "num_experts": 10,
    "num_experts_per_tok": 3,
}
_MISTRAL = LLAMA | {"architecture": "MistralForCausalLM", "sliding_window": WINDOW}
_MIXTRAL = LLAMA | {"architecture": "MixtralForCausalLM", "num_local_experts": 5}
_GEMMA = LLAMA | {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": WINDOW}
_GEMMA2 = _GEMMA | {
    "architecture": "Gemma2ForCausalLM",
    "num_hidden_layers": 3,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 2.5,
}
_GEMMA3 = _GEMMA | {
    "architecture": "Gemma3ForCausalLM",
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
    },
}
_PHI3 = LLAMA | {"architecture": "Phi3ForCausalLM", "pad_token_id": None, "original_max_position_embeddings": 512}
_GPT2 = {key: LLAMA[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")} | {
    "architecture": "GPT2LMHeadModel",
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 512,
}
_QWEN3_5 = LLAMA | {
    "architecture": "Qwen3_5ForCausalLM",
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, FULL, LINEAR, LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    **rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True),
}
_QWEN3_5_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_QWEN3_5_EXPERTS |= {"shared_expert_intermediate_size": 32}
_QWEN3_NEXT = _QWEN3_5 | _QWEN3_5_EXPERTS | rope(partial_rotary_factor=0.25) | {"architecture": "Qwen3NextForCausalLM"}
_KIMI = {key: value for key, value in _V3.items() if key != "n_routed_experts"} | {
    "architecture": "KimiLinearForCausalLM",
    "pad_token_id": None,
    "layer_types": [LINEAR, FULL, LINEAR],
    "q_lora_rank": None,
    "num_local_experts": 12,
    "linear_num_heads": 4,
    "linear_head_dim": 16,
}
_LFM = LLAMA | {"num_hidden_layers": 4, "layer_types": [CONV, FULL, CONV, CONV], "pad_token_id": None}
_LFM2 = _LFM | {"architecture": "Lfm2ForCausalLM", "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.4}
_LFM2_MOE = _LFM | {"architecture": "Lfm2MoeForCausalLM", "num_experts": 10, "moe_intermediate_size": 48}
_LFM3 = _LFM | {
    "architecture": "Lfm3ForCausalLM",
    "layer_types": [CONV, SLIDING, CONV, FULL],
    "head_dim": 32,
    "sliding_window": WINDOW,
}
_GRANITE = LLAMA | {
    "architecture": "GraniteMoeHybridForCausalLM",
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "intermediate_size": 48,
    "shared_intermediate_size": 80,
    "num_local_experts": 5,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.15,
    "logits_scaling": 0.7,
}
_DENSE_GRANITE = (
    _GRANITE | rope() | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
)
_NEMOTRON = {key: value for key, value in LLAMA.items() if key != "num_hidden_layers"} | {
    "architecture": "NemotronHForCausalLM",
    "hybrid_override_pattern": "M-*ME",
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "n_groups": 2,
    "chunk_size": 32,
    "n_routed_experts": 6,
    "moe_intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 80,
    "routed_scaling_factor": 1.5,
}
_VISION = {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
_MULTIPLIERS = {key: value for key, value in _GRANITE.items() if key.endswith(("_multiplier", "_scaling"))}
_GRANITE_MOE = LLAMA | _MULTIPLIERS | {"architecture": "GraniteMoeForCausalLM", "num_local_experts": 5}
_GLM = {key: value for key, value in _V3.items() if not key.endswith(("_rank", "_dim"))} | {
    "architecture": "Glm4MoeForCausalLM",
    "num_key_value_heads": 2,
    "head_dim": 32,
    "attention_bias": True,
}
_GLM_LITE = {key: value for key, value in _V3.items() if key != "first_k_dense_replace"} | {
    "architecture": "Glm4MoeLiteForCausalLM",
    "v_head_dim": 48,
}
_MINIMAX = LLAMA | {"architecture": "MiniMaxM2ForCausalLM", "head_dim": 32, "num_local_experts": 10, "rotary_dim": 16}
# Queries grow at 64 and 128. With no mscale_all_dim, transformers and Mistral agree on Mistral 4's scale.
_GROWING = rope("yarn", factor=8.0, original_max_position_embeddings=64, llama_4_scaling_beta=0.3)
_MINISTRAL = LLAMA | _GROWING | {"architecture": "Ministral3ForCausalLM", "head_dim": 32}
_MISTRAL4 = _V3 | _GROWING | {"architecture": "Mistral4ForCausalLM", "qk_nope_head_dim": 16}
_MUSE = LLAMA | {"num_hidden_layers": 5, "head_dim": 32, "sliding_window": WINDOW, "qk_scale_factor": 1.7}
_MUSE |= {"output_multiplier": 0.8, "final_logit_softcapping": 4.0}
_LAGUNA = LLAMA | {
    "architecture": "LagunaForCausalLM",
    "num_hidden_layers": 3,
    "layer_types": [FULL, SLIDING, FULL],
    "head_dim": 32,
    "sliding_window": WINDOW,
    "num_experts": 10,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 32,
    "moe_routed_scaling_factor": 1.5,
}
_TWO_ROPES = {
    FULL: {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 64},
    SLIDING: {"rope_type": "default", "rope_theta": 100.0},
}
_OLMO3 = LLAMA | {"architecture": "Olmo3ForCausalLM", "num_hidden_layers": 4, "sliding_window": WINDOW}
_SMOLLM3 = LLAMA | {"architecture": "SmolLM3ForCausalLM", "num_hidden_layers": 4, "pad_token_id": None}


def _muse(**changes):
    text, outer = _MUSE | changes, {"out_hidden_size": 64, "projector_hidden_size": 16}
    return within("MuseGlimmerForConditionalGeneration", text, "muse_glimmer_text", _VISION, **outer)


def _mistral3(text, model_type, **outer):
    return within("Mistral3ForConditionalGeneration", text, model_type, _VISION | {"image_size": 8}, **outer)


_GPT_OSS = LLAMA | {
    "architecture": "GptOssForCausalLM",
    "num_hidden_layers": 3,
    "head_dim": 32,
    "intermediate_size": 96,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "sliding_window": WINDOW,
    **rope("yarn", factor=8.0, original_max_position_embeddings=64, truncate=False),
}
_MIMO = LLAMA | {
    "architecture": "MiMoV2FlashForCausalLM",
    "num_hidden_layers": 3,
    "layer_types": [FULL, SLIDING, SLIDING],
    "head_dim": 48,
    "v_head_dim": 32,
    "sliding_window": WINDOW,
    "moe_intermediate_size": 48,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
}
_GEMMA4 = LLAMA | {
    "architecture": "Gemma4ForCausalLM",
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 2.5,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 48}
_SMALL_GEMMA4 = _GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": LLAMA["vocab_size"],
    "attention_k_eq_v": False,
}

MAIN_CASES = {
    "gemma4_moe": _GEMMA4 | _GEMMA4_EXPERTS,
    "gemma4_small": _SMALL_GEMMA4,
    "gpt_oss": _GPT_OSS,
    "mimo": _MIMO,
    "deepseek_v2": _V2 | rope("yarn", **YARN) | {"q_lora_rank": None, "topk_method": "greedy"},
    "deepseek_v3": _V3 | rope("yarn", **YARN),
    "qwen2": _QWEN2 | _QWEN_WINDOW | {"max_window_layers": 1},
    "qwen3": _QWEN3 | {"tie_word_embeddings": True},
    "qwen3_moe": _QWEN3_MOE | {"norm_topk_prob": True},
    "qwen3_5": _QWEN3_5,
    "qwen3_next": _QWEN3_NEXT | {"mlp_only_layers": [2]},
    "kimi_linear": _KIMI,
    "lfm3": _LFM3,
    "nemotron_h": _NEMOTRON,
    "mistral": _MISTRAL,
    "mixtral": _MIXTRAL,
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA3,
    "phi3": _PHI3
    | rope("longrope", partial_rotary_factor=0.75, **longrope_factors(6))
    | {"sliding_window": 39, "original_max_position_embeddings": 64},
    "gpt2": _GPT2,
    "glm4_moe": _GLM | {"use_qk_norm": True},
    "laguna": _LAGUNA
    | {"num_attention_heads_per_layer": [4, 12, 4], "moe_router_logit_softcapping": 2.0}
    | {"rope_parameters": _TWO_ROPES | {FULL: _TWO_ROPES[FULL] | {"partial_rotary_factor": 0.5}}},
    "minimax_m2": _MINIMAX,
    "ministral3": _MINISTRAL,
    "mistral4": _MISTRAL4,
    "muse_glimmer": _muse(),
    "olmo3": _OLMO3 | {"rope_parameters": _TWO_ROPES},
}
CASES = MAIN_CASES | {
    "gemma4": _GEMMA4,
    "gemma4 with everything, of odd sizes, untied": _SMALL_GEMMA4
    | _GEMMA4_EXPERTS
    | ODD_SIZES
    | {"head_dim": 10, "global_head_dim": 22, "hidden_size_per_layer_input": 7, "moe_intermediate_size": 23}
    | {"attention_bias": True, "attention_k_eq_v": True, "tie_word_embeddings": False, "rms_norm_eps": 0.1},
    "gemma4 with heads of 512, and the usual layers": _GEMMA4
    | {"global_head_dim": 512, "num_hidden_layers": 2, "layer_types": None},
    "gemma4_unified": {key: value for key, value in _GEMMA4.items() if "per_layer" not in key}
    | {"architecture": "Gemma4UnifiedForCausalLM"},
    "gpt_oss of odd sizes, tied": _GPT_OSS
    | ODD_SIZES
    | {"head_dim": 10, "attention_bias": False, "tie_word_embeddings": True, "rope_parameters": None},
    # transformers 5.17 ignores these two settings.
    "gpt_oss with another SwiGLU": _GPT_OSS | {"swiglu_limit": 3.0, "swiglu_alpha": 0.5},
    "mimo with groups and biases, not renormalised": _MIMO
    | {"n_group": 3, "topk_group": 2, "norm_topk_prob": False, "routed_scaling_factor": 1.5, "attention_bias": True}
    | {"attention_value_scale": None, "v_head_dim": 21, "mlp_layer_types": ["sparse", "dense", "sparse"]},
    "deepseek_v2 with groups and biases": _V2 | {"attention_bias": True},
    "deepseek_v2 of odd sizes, with no dense layer": _V2 | _ODD_DEEPSEEK | {"first_k_dense_replace": 0},
    "deepseek_v3 rotating halves, not renormalised": _V3 | {"rope_interleave": False, "norm_topk_prob": False},
    "deepseek_v3 in one group, with whole queries": _V3
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": None, "attention_bias": True, "tie_word_embeddings": True},
    # The norms inside attention keep an epsilon of their own.
    "deepseek_v3 of odd sizes, with a large epsilon": _V3 | _ODD_DEEPSEEK | {"rms_norm_eps": 0.1},
    "qwen2 of odd sizes, tied": _QWEN2 | ODD_SIZES | {"tie_word_embeddings": True},
    "qwen3 with a window and biases": _QWEN3
    | _QWEN_WINDOW
    | {"layer_types": [SLIDING, FULL, FULL], "attention_bias": True, "rms_norm_eps": 0.1},
    "qwen3_moe with dense layers": _QWEN3_MOE
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "qwen3_moe of odd sizes, with a window": _QWEN3_MOE
    | ODD_SIZES
    | _QWEN_WINDOW
    | {"head_dim": 10, "moe_intermediate_size": 23},
    "qwen3_5 of odd sizes, tied": _QWEN3_5
    | ODD_SIZES
    | {"linear_key_head_dim": 10, "linear_value_head_dim": 21, "linear_num_key_heads": 3, "linear_num_value_heads": 3}
    | {"linear_conv_kernel_dim": 2, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN3_5 | _QWEN3_5_EXPERTS | {"architecture": "Qwen3_5MoeForCausalLM"},
    "qwen3_next, not renormalised": _QWEN3_NEXT | {"norm_topk_prob": False, "decoder_sparse_step": 2},
    "kimi_linear of odd sizes, with a dense layer last": _KIMI
    | _ODD_DEEPSEEK
    | {"linear_num_heads": 3, "linear_head_dim": 10, "linear_conv_kernel_dim": 2, "rms_norm_eps": 0.1}
    | {"mlp_layer_types": ["sparse", "sparse", "dense"], "norm_topk_prob": False, "attention_bias": True},
    "lfm2": _LFM2,
    "lfm2 of odd sizes, untied, with biases": _LFM2
    | ODD_SIZES
    | {"block_ffn_dim_multiplier": 0.9, "block_multiple_of": 7, "conv_L_cache": 2, "conv_bias": True}
    | {"tie_word_embeddings": False, "norm_eps": 0.1},
    "lfm2_moe": _LFM2_MOE | {"routed_scaling_factor": 1.5},
    "lfm2_moe with no bias, not renormalised": _LFM2_MOE | {"use_expert_bias": False, "norm_topk_prob": False},
    "lfm3 with biases, and no gates or second norms": _LFM3
    | {"use_attention_gate": False, "use_sandwich_norm": False, "attention_bias": True, "conv_bias": True}
    | {"num_hidden_layers": 5, "layer_types": None},
    "granite": _GRANITE | {"tie_word_embeddings": True},
    "granite dense, of odd sizes, with rope and biases": _DENSE_GRANITE
    | ODD_SIZES
    | {"mamba_n_heads": 6, "mamba_n_groups": 3, "mamba_d_state": 10, "mamba_d_conv": 3, "rms_norm_eps": 0.1}
    | {"mamba_proj_bias": True, "mamba_conv_bias": False, "attention_bias": True, "time_step_limit": [0.3, 0.9]},
    "granite with attention alone": _DENSE_GRANITE | {"layer_types": [FULL] * 3},
    "granite with no attention": _GRANITE | {"layer_types": None, "use_cache": False},
    "nemotron_h with latent experts in groups": _NEMOTRON
    | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 24}
    | {"n_group": 3, "topk_group": 2, "norm_topk_prob": False},
    "nemotron_h dense, with biases": _NEMOTRON
    | {"hybrid_override_pattern": "M-M*-", "mlp_bias": True, "use_bias": True, "layer_norm_epsilon": 0.1},
    "granite 3": LLAMA | _MULTIPLIERS | {"architecture": "GraniteForCausalLM", "mlp_bias": True},
    "granite_moe": _GRANITE_MOE | {"tie_word_embeddings": True},
    "granite_moe with a shared MLP": _GRANITE_MOE
    | {"architecture": "GraniteMoeSharedForCausalLM", "shared_intermediate_size": 80},
    "glm4_moe in one group, with no norms or biases": _GLM | {"n_group": 1, "topk_group": 1, "attention_bias": False},
    "glm4_moe multimodal": within(
        "Glm4vMoeForConditionalGeneration",
        _GLM | rope(partial_rotary_factor=0.5, mrope_section=[2, 3, 3]),
        "glm4v_moe_text",
        {"depth": 1, "num_heads": 2, "image_size": 8, "out_hidden_size": 64},
    ),
    "glm4_moe_lite": _GLM_LITE,
    "glm4_moe_lite with a dense layer last": _GLM_LITE | {"mlp_layer_types": ["sparse", "sparse", "dense"]},
    "kimi_k25": within(
        "Kimi_K25ForConditionalGeneration",
        _V3 | rope("yarn", **YARN) | {"n_group": 1, "topk_group": 1},
        "deepseek_v3",
        _VISION | {"pos_emb_height": 2, "pos_emb_width": 2},
        projection_hidden_size=16,
    ),
    "laguna with a gate for each channel, and biases": _LAGUNA
    | {"gating": "per-element", "attention_bias": True, "mlp_layer_types": ["sparse", "dense", "sparse"]},
    "minimax_m2 of odd sizes": _MINIMAX | ODD_SIZES | {"head_dim": 10, "rotary_dim": 4, "rms_norm_eps": 0.1},
    "ministral3 multimodal, tied, with a window": _mistral3(
        _MINISTRAL | {"sliding_window": WINDOW, "tie_word_embeddings": True}, "ministral3", tie_word_embeddings=True
    ),
    "mistral4 multimodal, not renormalised": _mistral3(_MISTRAL4 | {"norm_topk_prob": False}, "mistral4"),
    "mistral multimodal": _mistral3(_MISTRAL, "mistral"),
    "muse_glimmer with large epsilons, biases, and RoPE in a full layer": _muse(
        rms_norm_eps=0.02, post_norm_eps=0.3, attention_bias=True, layer_rope_theta=[10000.0, 0, 10000.0, 0, 0]
    ),
    "olmo3 of odd sizes, with biases": _OLMO3 | ODD_SIZES | {"attention_bias": True, "rms_norm_eps": 0.1},
    "smollm3": _SMOLLM3,
    "smollm3 with windows": _SMOLLM3
    | {"no_rope_layers": [1, 0, 1, 0], "use_sliding_window": True, "sliding_window": WINDOW},
    "mistral with no window": _MISTRAL | {"sliding_window": None, "head_dim": 32},
    "mistral with a window of whole pages": _MISTRAL | {"sliding_window": 32},
    "mistral with a window inside a page": _MISTRAL | {"sliding_window": 5},
    "mixtral of odd sizes, with a window": _MIXTRAL | ODD_SIZES | {"sliding_window": 33, "num_experts_per_tok": 1},
    "gemma2 of odd sizes, with biases and no caps": _GEMMA2
    | ODD_SIZES
    | {"head_dim": 10, "attention_bias": True, "attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma3 untied, with a cap": _GEMMA3 | {"tie_word_embeddings": False, "final_logit_softcapping": 4.0},
    "gemma3 multimodal": with_vision(_GEMMA3),
    "qwen3_vl": within("Qwen3VLForConditionalGeneration", _QWEN3, "qwen3_vl_text", _QWEN_TOWER),
    "qwen3_vl_moe": within(
        "Qwen3VLMoeForConditionalGeneration", _QWEN3_MOE | {"norm_topk_prob": True}, "qwen3_vl_moe_text", _QWEN_TOWER
    ),
    "idefics3": within("Idefics3ForConditionalGeneration", LLAMA, "llama", _VISION | {"image_size": 8}),
    "phi3 of odd sizes": _PHI3 | ODD_SIZES,
    "phi3 rotating half of each head": _PHI3 | rope(partial_rotary_factor=0.5) | {"tie_word_embeddings": True},
    "gpt2 scaled by layer": _GPT2 | {"n_layer": 3, "scale_attn_by_inverse_layer_idx": True},
    "gpt2 of odd sizes, with relu": _GPT2
    | {"n_embd": 54, "n_head": 3, "n_inner": 75, "activation_function": "relu", "layer_norm_epsilon": 0.1},
}


def save_case(folder, name, **changes):
    return save_model(folder, **CASES[name] | changes)


def rename_tensors(folder, old, new):
    """Replaces the start of every name that has it."""
    with edited_weights(folder) as tensors:
        names = [name for name in tensors if name.startswith(old)]
        assert names
        tensors.update({new + name.removeprefix(old): tensors.pop(name) for name in names})
