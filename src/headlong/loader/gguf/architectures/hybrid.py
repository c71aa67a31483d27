"""Models with recurrent layers. `restore.py` has what more their tensors need."""

from headlong.loader.gguf import names
from headlong.loader.gguf.architectures import Recipe
from headlong.loader.gguf.architectures.dense import GRANITE_MOE, granite_settings
from headlong.loader.gguf.settings import FULL, SIGMOID, SOFTMAX, Json, Settings

_SSM = {"ssm_in": "in_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm", "ssm_out": "out_proj"}
_SSM |= {"ssm_a": "A_log", "ssm_d": "D", "ssm_dt.bias": "dt_bias"}
_DELTA = {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_beta": "in_proj_b", "ssm_alpha": "in_proj_a"}
_DELTA |= {"ssm_in": "in_proj_qkvz", "ssm_ba": "in_proj_ba"}
_QWEN = names.llama(
    names.within("linear_attn", _SSM | _DELTA),
    names.moe("mlp", shared="shared_expert"),
    ffn_gate_inp_shexp="mlp.shared_expert_gate",
    post_attention_norm="post_attention_layernorm",
)
_QWEN_MTP = names.moved(_QWEN, "mtp.layers") | {
    "blk.{layer}.nextn.eh_proj": "mtp.fc",
    "blk.{layer}.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "blk.{layer}.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "blk.{layer}.nextn.embed_tokens": "mtp.embed_tokens",
    "blk.{layer}.nextn.shared_head_norm": "mtp.norm",
    "blk.{layer}.nextn.shared_head_head": "mtp.lm_head",
}


def qwen35(file: Settings) -> Recipe:
    """Also its MoE models, and Qwen3-Next."""
    model_type = {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}.get(file.architecture, "qwen3_next")
    heads = file.size("ssm.time_step_rank")
    config = _hybrid(file, model_type) | {
        "layer_types": _layer_types(file, FULL, {"ssm_out": "linear_attention"}),
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_num_key_heads": file.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_value_head_dim": file.size("ssm.inner_size") // heads,
        "mtp_use_dedicated_embeddings": file.has("nextn.embed_tokens.weight"),
    }
    if file.architecture != "qwen35":
        config |= file.experts("num_experts", SOFTMAX)
        config["shared_expert_intermediate_size"] = file.size("expert_shared_feed_forward_length")
    return Recipe(config, _QWEN, _QWEN_MTP, plus_one="(?!ssm_).*norm")


def nemotron_h(file: Settings) -> Recipe:
    config, heads = _hybrid(file, "nemotron_h"), file.size("ssm.time_step_rank")
    kinds = _layer_types(file, "attention", {"ssm_out": "mamba", "ffn_gate_inp": "moe", "ffn_down": "mlp"})
    if "mlp" in kinds:  # beside experts, the key holds their width
        config["intermediate_size"] = file.header.tensor(f"blk.{kinds.index('mlp')}.ffn_down.weight").shape[-1]
    if "moe" in kinds:
        config |= file.experts("n_routed_experts", SIGMOID) | file.routing()
        config["moe_shared_expert_intermediate_size"] = file.size("expert_shared_feed_forward_length")
        config["moe_latent_size"] = file.get("moe_latent_size", 0) or None
    config |= {
        "layers_block_type": kinds,
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mamba_num_heads": heads,
        "mamba_head_dim": file.size("ssm.inner_size") // heads,
        "ssm_state_size": file.size("ssm.state_size"),
        "n_groups": file.size("ssm.group_count"),
        "conv_kernel": file.size("ssm.conv_kernel"),
        "use_conv_bias": file.has("ssm_conv1d.bias"),
        "use_bias": file.has("ssm_out.bias"),
    }
    mixer = _SSM | {f"attn_{part}": f"{part}_proj" for part in "qkv"} | {"attn_output": "o_proj"}
    mixer |= {"ffn_latent_down": "fc1_latent_proj", "ffn_latent_up": "fc2_latent_proj"}
    tensors = names.llama(names.within("mixer", mixer), names.mlp("mixer"), names.moe("mixer"), attn_norm="norm")
    tensors |= {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}
    return Recipe(config, tensors, interleaved=True)  # even without RoPE


def granite_hybrid(file: Settings) -> Recipe:
    config = _hybrid(file, "granitemoehybrid")
    config |= granite_settings(file, config) | {
        "layer_types": _layer_types(file, "attention", {"ssm_out": "mamba"}),
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned", True) else "nope",
        "mamba_n_heads": file.size("ssm.time_step_rank"),
        "mamba_n_groups": file.size("ssm.group_count"),
        "mamba_d_state": file.size("ssm.state_size"),
        "mamba_d_conv": file.size("ssm.conv_kernel"),
        "mamba_expand": file.size("ssm.inner_size") // config["hidden_size"],
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_proj_bias": file.has("ssm_out.bias"),
    }
    return Recipe(config, GRANITE_MOE | names.in_layers(names.within("mamba", _SSM)), interleaved=True)


def lfm2(file: Settings) -> Recipe:
    """Also its MoE models."""
    config = _hybrid(file, "lfm2")
    config |= {
        "layer_types": _layer_types(file, FULL, {"shortconv.out_proj": "conv"}),
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": file.size("shortconv.l_cache"),
        "conv_bias": file.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,  # the converter has done so
    }
    if file.architecture == "lfm2moe":
        config |= file.experts("num_experts", SIGMOID) | file.routing(normalizes=True)
        config |= {"model_type": "lfm2_moe", "use_expert_bias": file.has(names.ROUTER_BIAS)}
        config["num_dense_layers"] = file.get("leading_dense_block_count", 0)
    tensors = names.llama(
        {f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
        names.mlp("feed_forward", names=names.NUMBERED),
        names.moe("feed_forward", names.NUMBERED) | {names.ROUTER_BIAS: "feed_forward.expert_bias"},
        attn_norm="operator_norm",
        attn_q_norm="self_attn.q_layernorm",
        attn_k_norm="self_attn.k_layernorm",
        attn_output="self_attn.out_proj",
        ffn_norm="ffn_norm",
    )
    return Recipe(config, tensors | {"token_embd_norm": "model.norm"})


def _hybrid(file: Settings, model_type: str) -> Json:
    if file.get("attention.sliding_window", 0):
        raise file.error("attention.sliding_window", "is not supported")
    rms_eps = "attention.layer_norm_rms_epsilon"
    eps = file.find(rms_eps, float) or file.find("attention.layer_norm_epsilon", float)
    width = file.size("feed_forward_length", 1)  # a model may have no MLP
    return file.replace({rms_eps: eps, "feed_forward_length": width}).decoder(model_type)


def _layer_types(file: Settings, default: str, by_weight: dict[str, str]) -> list[str]:
    """Each layer's type, by a weight that only that type has. The keys that tell have changed between converters."""
    return [
        next((kind for part, kind in by_weight.items() if file.has(f"{part}.weight", layer)), default)
        for layer in range(file.layers)
    ]
