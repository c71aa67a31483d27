"""Gemma 2 and later."""

from headlong.loader.gguf import names
from headlong.loader.gguf.architectures import Recipe
from headlong.loader.gguf.settings import FULL, SLIDING, SOFTMAX, Json, Settings
from headlong.types.errors import ModelError

_GEMMA4 = names.llama(
    names.SANDWICH,
    {"layer_output_scale.weight": "layer_scalar"},
    # The experts, which run beside the MLP.
    names.mlp("experts.{expert}", "_exps"),
    {"ffn_gate_inp": "router.proj", "ffn_gate_inp.scale": "router.scale"},
    {"ffn_down_exps.scale": "router.per_expert_scale", "pre_ffw_norm_2": "pre_feedforward_layernorm_2"},
    {f"post_ffw_norm_{branch}": f"post_feedforward_layernorm_{branch}" for branch in (1, 2)},
    # Per-layer embeddings.
    {"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection", "post_norm": "post_per_layer_input_norm"},
) | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_UNTURNED = 1e20  # a rotary factor above this leaves its pair as it is


def gemma2(file: Settings) -> Recipe:
    file = file.replace({"attention.sliding_window": file.get("attention.sliding_window", 0) or 4096})
    config = file.decoder("gemma2") | {
        "layer_types": file.layer_types(2),
        "attn_logit_softcapping": file.get("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": file.get("final_logit_softcapping", 30.0) or None,
    }
    return _gemma(config, layers_of_27b=46)


def gemma3(file: Settings) -> Recipe:
    config = file.decoder("gemma3_text")
    config |= {
        "layer_types": file.layer_types(6),
        "rope_parameters": {FULL: config["rope_parameters"]},
        "rope_local_base_freq": file.get("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": file.get("final_logit_softcapping", 0.0) or None,
    }
    return _gemma(config, layers_of_27b=62)


def gemma4(file: Settings) -> Recipe:
    """Keys without `_swa` are the full layers'."""
    kinds = file.layer_types(6)
    kv_heads, widths = file.by_layer("attention.head_count_kv"), file.by_layer("feed_forward_length")
    first = {"attention.head_count_kv": kv_heads[0], "feed_forward_length": widths[0]}
    config = file.replace(first).decoder("gemma4_text")
    dims = {FULL: config["head_dim"], SLIDING: file.size("attention.key_length_swa")}
    full = kinds.index(FULL) if FULL in kinds else 0
    config |= {
        "layer_types": kinds,
        "head_dim": dims[SLIDING],
        "per_layer_config": {
            str(layer): {"head_dim": dims[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "rope_parameters": {
            FULL: _proportional(file, config["rope_parameters"]),
            SLIDING: file.plain_rope(dims[SLIDING], "_swa"),
        },
        "attention_k_eq_v": file.has("attn_k.weight", full) and not file.has("attn_v.weight", full),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "final_logit_softcapping": file.get("final_logit_softcapping", 0.0) or None,
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": file.has("ffn_gate_inp.weight"),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = file.header.tensor("per_layer_token_embd.weight").shape[0]
    if config["enable_moe_block"]:
        config |= file.experts("num_experts", SOFTMAX) | {"top_k_experts": file.size("expert_used_count")}
    return Recipe(config, _GEMMA4)


def gemma4_assistant(file: Settings) -> Recipe:
    own = {"model_type": "gemma4_assistant", "backbone_hidden_size": file.size("embedding_length_out")}
    projections = {f"nextn.{name}": name for name in ("pre_projection", "post_projection")}
    return Recipe(gemma4(file).config | own, _GEMMA4 | projections)


def _proportional(file: Settings, rope: Json) -> Json:
    """The converter writes a rotary factor for each pair: 1 if it turns, and else a huge one."""
    factors = file.floats("rope_freqs.weight")
    turning = factors.count(1)
    if not all(factor > _UNTURNED for factor in factors[turning:]):
        raise ModelError(f"{file.header.path}: rope_freqs.weight must have ones, and then only huge factors")
    share = min((turning + 0.5) / len(factors), 1.0)  # the product is rounded down
    return {"rope_type": "proportional", "rope_theta": rope["rope_theta"], "partial_rotary_factor": share}


def _gemma(config: Json, layers_of_27b: int) -> Recipe:
    """No key holds the queries' scale. It is by head_dim in all but the largest size."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] / config["num_attention_heads"] if is_27b else config["head_dim"]
    return Recipe(config | {"query_pre_attn_scalar": scalar}, names.llama(names.SANDWICH), plus_one=".*norm")
