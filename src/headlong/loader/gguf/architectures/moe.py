"""Attention models with a mixture of experts (MoE)."""

from headlong.loader.gguf import names
from headlong.loader.gguf.architectures import Recipe
from headlong.loader.gguf.settings import FULL, SIGMOID, SLIDING, SOFTMAX, Json, Settings

_MLA = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
}
# What DeepSeek's and GLM's MTP layer has beside a usual layer's tensors.
_MTP = names.in_layers(
    {f"nextn.{part}": part for part in ("eh_proj", "enorm", "hnorm", "embed_tokens")}
    | {f"nextn.shared_head_{part}": f"shared_head.{part}" for part in ("norm", "head")}
)


def qwen3_moe(file: Settings) -> Recipe:
    config = file.decoder("qwen3_moe") | file.experts("num_experts", SOFTMAX) | {"norm_topk_prob": True}
    return Recipe(config, names.llama())


def deepseek2(file: Settings) -> Recipe:
    """Also Kimi K2 and GLM-4.7-Flash, which are DeepSeek-V3, and Mistral's MoE models from their own format."""
    tensors = names.llama(_MLA)
    if file.get("attention.temperature_scale", 0.0):
        return mistral4(file)
    if file.get("expert_gating_func", 0) == SIGMOID or file.has(names.ROUTER_BIAS):
        model_type = "glm4_moe_lite" if file.has("nextn.eh_proj.weight") else "deepseek_v3"  # which loses its MTP layer
        config = _latent(file, model_type) | _deepseek_experts(file, SIGMOID)
        return Recipe(config, tensors, tensors | _MTP)
    config = _latent(file, "deepseek_v2") | _deepseek_experts(file, SOFTMAX)
    return Recipe(config | {"topk_method": "group_limited_greedy"}, tensors)


def mistral4(file: Settings) -> Recipe:
    config = _latent(file, "mistral4") | _deepseek_experts(file, SOFTMAX)
    original = config["original_max_position_embeddings"]
    if file.get("attention.temperature_length", original or 0) != (original or 0):
        raise file.error("attention.temperature_length", "must be the original context's length")
    # The converter drops this from a config.json. It is the published model's.
    config["rope_parameters"]["llama_4_scaling_beta"] = file.get("attention.temperature_scale", 0.1)
    return Recipe(config, names.llama(_MLA))


def glm4_moe(file: Settings) -> Recipe:
    config = file.decoder("glm4_moe") | _deepseek_experts(file, SIGMOID)
    config |= {
        "attention_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        "use_qk_norm": file.has("attn_q_norm.weight"),
    }
    tensors = names.llama(post_attention_norm="post_attention_layernorm")
    return Recipe(config, tensors, tensors | _MTP)


def minimax_m2(file: Settings) -> Recipe:
    config = file.decoder("minimax_m2") | file.experts("num_local_experts", SIGMOID, "intermediate_size")
    bias = {names.ROUTER_BIAS: "block_sparse_moe.e_score_correction_bias"}
    return Recipe(config, names.llama(names.moe("block_sparse_moe", names.NUMBERED), bias))


def laguna(file: Settings) -> Recipe:
    heads = file.by_layer("attention.head_count")[: file.layers]
    config = file.replace({"attention.head_count": heads[0]}).decoder("laguna")
    gates = file.header.tensor("blk.0.attn_gate.weight").shape[0]
    config |= file.experts("num_experts", SIGMOID) | {
        "num_attention_heads_per_layer": heads,
        "gating": "per-head" if gates == heads[0] else "per-element",
        "layer_types": file.layer_types(4, full_first=True),
        "rope_parameters": file.two_ropes(config),
        "mlp_layer_types": file.mlp_layer_types(),
        "shared_expert_intermediate_size": file.size("expert_shared_feed_forward_length"),
        "moe_routed_scaling_factor": file.get("expert_weights_scale", 0.0) or 1.0,
        "norm_topk_prob": file.get("expert_weights_norm", True),
    }
    return Recipe(config, names.llama(attn_gate="self_attn.g_proj"))


def gpt_oss(file: Settings) -> Recipe:
    truncates = file.get("rope.scaling.yarn_truncate", False)  # the published models' files are older than the key
    config = file.replace({"rope.scaling.yarn_truncate": truncates}).decoder("gpt_oss")
    config |= file.experts("num_local_experts", SOFTMAX, "intermediate_size") | {"layer_types": file.layer_types(2)}
    own = {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}
    return Recipe(config, names.llama(own, post_attention_norm="post_attention_layernorm"))


def mimo2(file: Settings) -> Recipe:
    kinds, key = file.layer_types(0), "attention.head_count_kv"
    full, sliding = ([layer for layer, own in enumerate(kinds) if own == kind] for kind in (FULL, SLIDING))
    config = file.replace({key: file.size(key, layers=full)}).decoder("mimo_v2_flash")
    config |= file.experts("n_routed_experts", SIGMOID) | file.routing(normalizes=True)
    config |= {
        # Xiaomi's 128 counts the tokens before a row's own. The converter copies it, or else transformers' 129.
        "sliding_window_size": 128 if config["sliding_window"] == 128 else None,
        "layer_types": kinds,
        "mlp_layer_types": file.mlp_layer_types(),
        "rope_parameters": file.two_ropes(config),
        "swa_num_key_value_heads": file.size(key, layers=sliding),
        "v_head_dim": file.size("attention.value_length"),
        "attention_value_scale": file.get("attention.value_scale", 0.707),  # the first files lack the key
        "attention_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        "add_full_attention_sink_bias": any(file.has("attn_sinks.weight", layer) for layer in full),
        "add_swa_attention_sink_bias": any(file.has("attn_sinks.weight", layer) for layer in sliding),
    }
    sinks = {"attn_sinks.weight": "self_attn.attention_sink_bias"}
    mtp = names.llama(sinks, ffn_norm="pre_mlp_layernorm", layer_output_norm="final_layernorm") | _MTP
    return Recipe(config, names.llama(sinks), names.moved(mtp, "model.mtp.layers"))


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
        "first_k_dense_replace": file.mlp_layer_types().count("dense"),  # GLM-4.7-Flash's key may be wrong
    }
