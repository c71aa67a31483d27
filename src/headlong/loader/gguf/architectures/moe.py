"""Attention models with a mixture of experts (MoE)."""

from headlong.loader.gguf import names
from headlong.loader.gguf.architectures import Recipe
from headlong.loader.gguf.settings import SIGMOID, SOFTMAX, Json, Settings

_MLA = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
}


def qwen3_moe(file: Settings) -> Recipe:
    config = file.decoder("qwen3_moe") | file.experts("num_experts", SOFTMAX) | {"norm_topk_prob": True}
    return Recipe(config, names.llama())


def deepseek2(file: Settings) -> Recipe:
    if file.get("expert_gating_func", 0) == SIGMOID or file.has(names.ROUTER_BIAS):
        config = _latent(file, "deepseek_v3") | _deepseek_experts(file, SIGMOID)
    else:
        config = _latent(file, "deepseek_v2") | _deepseek_experts(file, SOFTMAX)
        config["topk_method"] = "group_limited_greedy"
    return Recipe(config, names.llama(_MLA))


def _latent(file: Settings, model_type: str) -> Json:
    """A decoder with multi-head latent attention (MLA)."""
    rotary = file.size("rope.dimension_count")
    # Files with attn_k_b and attn_v_b use the usual keys for the latent, and `_mla` keys for the head sizes.
    suffix = "_mla" if file.get("attention.key_length_mla", 0) else ""
    return file.replace({"attention.key_length": rotary}).decoder(model_type) | {
        "q_lora_rank": file.get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": file.size(f"attention.key_length{suffix}") - rotary,
        "v_head_dim": file.size(f"attention.value_length{suffix}"),
    }


def _deepseek_experts(file: Settings, gating: int) -> Json:
    return {
        **file.experts("n_routed_experts", gating),
        **file.routing(),
        "n_shared_experts": file.get("expert_shared_count", 0),
        "first_k_dense_replace": file.get("leading_dense_block_count", 0),
    }
