"""Tiny attention models of recent families, and what llama.cpp's converter makes of them.

tests/slow holds this to the converter itself.
"""

import json
import re
from collections import defaultdict

import numpy as np
import safetensors.numpy

from tests.families import CASES, FULL, SLIDING, rope
from tests.models.gguf_files import _KEYS, _head_dim


def _text(case, **changes):
    return case | {"text_config": case["text_config"] | changes}


# Where a setting has no key, it is as in the published models.
_YARN = {"factor": 8.0, "original_max_position_embeddings": 64}
_UNSCALED = {"rope_type": "default", "rope_theta": 1000.0}
_MISTRAL4 = _text(CASES["mistral4 multimodal, not renormalised"], norm_topk_prob=True, n_group=1, topk_group=1)
MODELS = {
    "gemma4": CASES["gemma4"],
    "gemma4 with experts": CASES["gemma4_moe"],
    "gemma4 with per-layer embeddings": CASES["gemma4_small"],
    "gpt-oss": CASES["gpt_oss"],
    "gpt-oss with rounded YaRN": CASES["gpt_oss"] | rope("yarn", **_YARN, truncate=True),
    "mimo2": CASES["mimo"],
    "glm4moe": CASES["glm4_moe"],
    "deepseek2": CASES["glm4_moe_lite"],
    "deepseek2 of Kimi K2.5": _text(CASES["kimi_k25"], **rope("yarn", **_YARN, mscale=1.0, mscale_all_dim=1.0)),
    "minimax-m2": CASES["minimax_m2"],
    "mistral3": CASES["ministral3"] | rope("yarn", **_YARN, mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.3),
    "mistral3 without YaRN": _text(CASES["mistral multimodal"], sliding_window=None),
    "mistral4": _text(_MISTRAL4, **rope("yarn", **_YARN, llama_4_scaling_beta=0.1)),
    "mistral4 without YaRN": _text(
        _MISTRAL4, **rope("yarn", factor=1.0, original_max_position_embeddings=512, llama_4_scaling_beta=0.1)
    ),
    "muse-glimmer": CASES["muse_glimmer"],
    "laguna": CASES["laguna"]
    | {"num_hidden_layers": 5, "layer_types": [FULL, *[SLIDING] * 3, FULL], "moe_router_logit_softcapping": 0.0}
    | {"num_attention_heads_per_layer": [4, 12, 12, 12, 4]},
    "laguna without windows": CASES["laguna"]
    | {"layer_types": None, "num_attention_heads_per_layer": None, "moe_router_logit_softcapping": 0.0}
    | {"gating": "per-element", "sliding_window": 0},
    "olmo2": CASES["olmo3"]
    | {"rope_parameters": {FULL: _UNSCALED | _YARN | {"rope_type": "yarn"}, SLIDING: _UNSCALED}},
    "olmo2 without windows": {key: x for key, x in CASES["olmo3"].items() if key != "sliding_window"}
    | {"architecture": "Olmo2ForCausalLM", **rope()},
    "smollm3": CASES["smollm3"],
    "granite": CASES["granite 3"],
    "granitemoe": CASES["granite_moe"],
    "granitemoe with a shared MLP": CASES["granite_moe with a shared MLP"],
}
_FAMILY_KEYS = _KEYS | {
    "attention.value_length": "v_head_dim",
    "attention.value_scale": "attention_value_scale",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "attention.head_count": "num_attention_heads_per_layer num_attention_heads",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling output_multiplier",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor moe_routed_scaling_factor",
}
_INTERLEAVED = ("granite", "granitemoe", "mistral3", "muse-glimmer", "smollm3")
_AFTER_ATTENTION = ("gemma4", "glm4moe", "gpt-oss", "muse-glimmer", "olmo2")  # the others call that norm ffn_norm
_OUTER = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_OUTER |= {"embed_tokens_per_layer": "per_layer_token_embd", "per_layer_model_projection": "per_layer_model_proj"}
_OUTER |= {"per_layer_projection_norm": "per_layer_proj_norm"}
_OUTER |= {name: f"nextn.{name}" for name in ("pre_projection", "post_projection")}
_PARTS = {  # the first pattern that matches a layer's tensor names it
    r"input_layernorm": "attn_norm",
    r"pre_mlp_layernorm": "ffn_norm",
    r"final_layernorm": "layer_output_norm",
    r"layer_scalar": "layer_output_scale.weight",
    r"per_layer_input_gate": "inp_gate",
    r"per_layer_projection": "proj",
    r"post_per_layer_input_norm": "post_norm",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"router(\.proj)?": "ffn_gate_inp",
    r"self_attn\.(sinks|attention_sink_bias)": "attn_sinks.weight",
    r"pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    r"pre_feedforward_layernorm": "ffn_norm",
    r"post_feedforward_layernorm": "post_ffw_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.g(ate)?_proj": "attn_gate",
    r"self_attn\.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    r"self_attn\.(\w+)_(layer)?norm": r"attn_\1_norm",
    r".*e_score_correction_bias": "exp_probs_b.bias",
    r"\w+\.(gate|router(\.layer)?)(?=\.)": "ffn_gate_inp",
    r"mlp\.experts\.(\w+)_proj_bias": r"ffn_\1_exps.bias",
    r"(\w+\.)?experts\.(\w+)_proj(\.weight)?": r"ffn_\2_exps.weight",
    r"(mlp\.shared_experts?|shared_mlp)\.(\w+)_proj": r"ffn_\2_shexp",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"(eh_proj|[eh]norm|embed_tokens)": r"nextn.\1",
    r"shared_head\.": "nextn.shared_head_",
}
_SPELLINGS = {".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}
_SPELLINGS |= {
    ".blocks.": ".layers.",
    "moe.output_linear": "moe.experts.down_proj",
    "mlp.output_linear": "mlp.down_proj",
}


def convert_family(folder, name):
    """The values and tensors for `write`. `name` starts with the architecture."""
    config, architecture = json.loads((folder / "config.json").read_text()), name.split()[0]
    config |= config.get("text_config", {})
    keys = {key: next(filter(None, map(config.get, names.split())), None) for key, names in _FAMILY_KEYS.items()}
    keys |= _rope_keys(config)
    tensors = _convert_tensors(folder, config, architecture)
    if mtp_layers := sum(name.endswith(".enorm.weight") for name in tensors):
        keys |= {"nextn_predict_layers": mtp_layers, "block_count": keys["block_count"] + mtp_layers}
    if "layer_types" in config and architecture != "laguna":
        keys["attention.sliding_window_pattern"] = [kind == SLIDING for kind in config["layer_types"]]
    if "kv_lora_rank" in config:
        keys["attention.head_count_kv"] = 1
        keys["rope.dimension_count"] = rotary = config["qk_rope_head_dim"]
        keys["attention.key_length_mla"] = config["qk_nope_head_dim"] + rotary
        keys["attention.value_length_mla"] = config["v_head_dim"]
    if "backbone_hidden_size" in config:
        keys |= {"embedding_length_out": config["backbone_hidden_size"], "nextn_predict_layers": keys["block_count"]}
    match architecture:
        case "gemma4" | "gemma4-assistant":
            keys |= _gemma_keys(config, tensors)
            pairs = keys["attention.key_length"] // 2
            tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32)
        case "mimo2":
            slides = keys["attention.sliding_window_pattern"] = list(map(int, keys["attention.sliding_window_pattern"]))
            keys["attention.head_count_kv"] = [config["num_key_value_heads"] * (1 + each) for each in slides]
        case "minimax-m2" | "gpt-oss":
            keys["expert_feed_forward_length"] = config["intermediate_size"]
        case "mistral3":
            keys["attention.temperature_scale"] = config["rope_parameters"].get("llama_4_scaling_beta")
            keys["rope.scaling.yarn_log_multiplier"] = config["rope_parameters"].get("mscale_all_dim")
        case "smollm3":
            keys["attention.rope_pattern"] = list(map(bool, config["no_rope_layers"]))
    return {"general.architecture": architecture} | {f"{architecture}.{key}": x for key, x in keys.items()}, tensors


def _gemma_keys(config, tensors):
    dims = [len(tensors[f"blk.{layer}.attn_q_norm.weight"]) for layer in range(config["num_hidden_layers"])]
    own = {int(layer): each for layer, each in config["per_layer_config"].items()}
    return {
        "attention.head_count_kv": [(config | own.get(i, {}))["num_key_value_heads"] for i in range(len(dims))],
        "feed_forward_length": [len(tensors[f"blk.{layer}.ffn_up.weight"]) for layer in range(len(dims))],
        **dict.fromkeys(("attention.key_length", "rope.dimension_count"), dims[-1]),
        "attention.key_length_swa": dims[0],
    }


def _rope_keys(config):
    ropes, keys = config["rope_parameters"], {}
    for suffix, own in ("", ropes.get(FULL, ropes)), ("_swa", ropes.get(SLIDING)):
        if own:
            keys[f"rope.freq_base{suffix}"] = float(own["rope_theta"])
            keys[f"rope.dimension_count{suffix}"] = int(_head_dim(config) * own.get("partial_rotary_factor", 1))
    if (own := ropes.get(FULL, ropes))["rope_type"] == "yarn":
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": own["factor"]}
        keys["rope.scaling.original_context_length"] = own["original_max_position_embeddings"]
        keys["rope.scaling.yarn_truncate"] = own.get("truncate") or None  # older converters left it out
        keys["rope.scaling.yarn_log_multiplier"] = own.get("mscale_all_dim", 0) / 10 or None
    return keys


def _convert_tensors(folder, config, architecture):
    tensors, experts = {}, defaultdict(dict)
    for name, x in safetensors.numpy.load_file(folder / "model.safetensors").items():
        name = re.sub(r"mtp\.layers\.(\d)", lambda m: f"layers.{config['num_hidden_layers'] + int(m[1])}", name)
        for spelling, usual in _SPELLINGS.items():
            name = name.replace(spelling, usual)
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts[match[1] + match[3]][int(match[2])] = x
        elif not re.search("vision|multi_modal|mm_projector|masked_embedding", name):
            tensors[name] = x
    tensors |= {name: np.stack([each[i] for i in range(len(each))]) for name, each in experts.items()}
    converted = {}
    for name, x in tensors.items():
        if match := re.search(r"layers\.(\d+)\.(.*)", name):
            for part, y in _change(match[2], x, config, architecture).items():
                converted[f"blk.{match[1]}.{_rename(part, architecture)}"] = y
        else:
            converted[f"{_OUTER[name.split('.')[-2]]}.weight"] = x
    return converted


def _rename(part, architecture):
    after = "post_attention_norm" if architecture.startswith(_AFTER_ATTENTION) else "ffn_norm"
    patterns = _PARTS | {"post_attention_layernorm": after}
    return next(re.sub(pattern, new, part, count=1) for pattern, new in patterns.items() if re.match(pattern, part))


def _change(part, x, config, architecture):
    """The tensors that this one becomes."""
    changed = {part: x}
    if architecture in _INTERLEAVED and re.match(r"self_attn\.[qk]_proj", part):
        changed[part] = x.reshape(-1, 2, _head_dim(config) // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
    if architecture == "muse-glimmer" and "layernorm" in part:
        changed[part] = x + 1
    if architecture == "muse-glimmer" and "q_proj" in part:
        ones = np.ones(config["head_dim"], np.float32)
        changed |= {"self_attn.q_norm.weight": ones * config["qk_scale_factor"], "self_attn.k_norm.weight": ones}
    if "kv_b_proj" in part:
        heads = x.reshape(config["num_attention_heads"], -1, x.shape[1])
        keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
        return {"self_attn.k_b_proj.weight": keys.transpose(0, 2, 1), "self_attn.v_b_proj.weight": values}
    if architecture == "gpt-oss" and "experts" in part:
        x = x.swapaxes(1, 2) if x.ndim == 3 else x
        if "gate_up" in part:
            return {part.replace("gate_up", half): x[:, first::2] for first, half in enumerate(("gate", "up"))}
        return {part: x}
    if "input_linear" in part:
        module = "shared_mlp" if "shared" in part else "mlp.experts"
        return dict(zip((f"{module}.gate_proj.weight", f"{module}.up_proj.weight"), np.split(x, 2, -2), strict=True))
    return changed
