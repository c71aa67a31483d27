"""Llama, and the dense models that are derived from it."""

from headlong.loader.gguf import names
from headlong.loader.gguf.architectures import Recipe
from headlong.loader.gguf.settings import SLIDING, Json, Settings
from headlong.types.errors import ModelError

GRANITE_MOE = names.llama(
    names.moe("block_sparse_moe"),
    dict.fromkeys(("ffn_up", "ffn_up_shexp"), "shared_mlp.input_linear"),  # with the gate
    dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
)


def llama(file: Settings) -> Recipe:
    """Also Mistral and Mixtral."""
    config = file.decoder("mistral" if file.get("attention.sliding_window", 0) else "llama")
    if experts := file.get("expert_count", 0):
        used = file.size("expert_used_count")
        config |= {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": used}
    return Recipe(config, names.llama(names.moe("block_sparse_moe", names.NUMBERED)), interleaved=True)


def qwen(file: Settings) -> Recipe:
    return Recipe(file.decoder(file.architecture), names.llama())


def phi3(file: Settings) -> Recipe:
    tensors = names.llama(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
    return Recipe(file.decoder("phi3"), tensors, fused_qkv=True)


def smollm3(file: Settings) -> Recipe:
    config = file.decoder("smollm3") | {"no_rope_layers": file.find("attention.rope_pattern", list[bool])}
    return Recipe(config, names.llama(), interleaved=True)


def olmo2(file: Settings) -> Recipe:
    """OLMo 3, and OLMo 2, which is the same without windows."""
    config = file.decoder("olmo3")
    config |= {"layer_types": file.layer_types(4), "rope_parameters": file.two_ropes(config)}
    return Recipe(config, names.llama(names.SANDWICH))


def mistral3(file: Settings) -> Recipe:
    """Ministral 3, and Mistral Small 3, whose queries do not grow."""
    config = file.decoder("ministral3")
    rope = config["rope_parameters"] | {"llama_4_scaling_beta": file.get("attention.temperature_scale", 0.0)}
    if rope.get("rope_type") == "yarn":  # here the key is not a tenth
        rope |= {"mscale": 1.0, "mscale_all_dim": file.get("rope.scaling.yarn_log_multiplier", 0.0)}
    return Recipe(config | {"rope_parameters": rope}, names.llama(), interleaved=True)


def muse_glimmer(file: Settings) -> Recipe:
    config, kinds = file.decoder("muse_glimmer"), file.layer_types(4)
    # Its norms on queries and keys have no weights. The converter makes some, to hold the queries' scale.
    scales, ones = (
        {gain for layer in range(file.layers) for gain in file.floats(f"blk.{layer}.attn_{part}_norm.weight")}
        for part in "qk"
    )
    if len(scales) > 1 or ones != {1}:
        raise ModelError(f"{file.header.path}: attn_q_norm must hold one value throughout, and attn_k_norm only ones")
    config |= {
        "layer_types": kinds,
        "layer_rope_theta": [config["rope_parameters"]["rope_theta"] * (kind == SLIDING) for kind in kinds],
        "qk_scale_factor": scales.pop(),
        "output_multiplier": file.need("logit_scale", float),
        "final_logit_softcapping": file.get("final_logit_softcapping", 30.0),
    }
    tensors = names.llama(names.SANDWICH, attn_gate="self_attn.gate_proj")
    return Recipe(config, tensors, interleaved=True, plus_one="(?!output).*norm")


def granite(file: Settings) -> Recipe:
    """Also its MoE models."""
    if not file.get("rope.scaling.finetuned", True):
        raise file.error("rope.scaling.finetuned", "turns RoPE off, which only granitehybrid supports")
    has_experts = file.get("expert_count", 0) > 0
    config = file.decoder("granitemoe" if has_experts else "granite")
    config |= granite_settings(file, config)
    return Recipe(config, GRANITE_MOE if has_experts else names.llama(), interleaved=True)


def granite_settings(file: Settings, config: Json) -> Json:
    experts = file.get("expert_count", 0)
    shared = file.get("expert_shared_feed_forward_length", 0)
    return {
        "embedding_multiplier": file.get("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": file.get("residual_scale", 0.0) or 1.0,
        "attention_multiplier": file.get("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "logits_scaling": file.get("logit_scale", 0.0) or 1.0,
        "shared_intermediate_size": shared if experts else shared or config["intermediate_size"],
        "num_local_experts": experts,
        "num_experts_per_tok": experts and file.size("expert_used_count"),
    }
