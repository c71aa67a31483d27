"""Writes a tiny model's folder as a GGUF file. The tensors' names come from the gguf library's own table."""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
import safetensors.numpy
import torch
from gguf import TokenType
from tokenizers import pre_tokenizers

from tests.tiny import TEMPLATE

BYTE_VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": sorted(pre_tokenizers.ByteLevel.alphabet()),
    "tokenizer.ggml.token_type": [TokenType.NORMAL.value] * 256,
    "tokenizer.chat_template": TEMPLATE,
}
_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
}
_KEYS = {  # and the settings that they may come from
    "block_count": "num_layers n_layer num_hidden_layers",
    "decoder_block_count": "num_decoder_layers",
    "decoder_start_token_id": "decoder_start_token_id",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd d_model",
    "feed_forward_length": "intermediate_size d_ff n_embd",
    "attention.head_count": "num_attention_heads n_head num_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim d_kv",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps layer_norm_epsilon",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_count": "n_routed_experts num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
}


def write(path, values, tensors=None, **splitting):
    """Values of None are left out. A tensor is an array, or its bytes and their type. Returns the first file."""
    writer = gguf.GGUFWriter(path, values["general.architecture"], **splitting)
    for key, value in values.items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.ARRAY if isinstance(value, bytes) else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def convert(folder, *, split_kv_b=True):
    """The values and tensors for `write`."""
    config = json.loads((folder / "config.json").read_text())
    own = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = {key: next(filter(None, map(config.get, names.split())), None) for key, names in _KEYS.items()}
    keys["context_length"] = keys["context_length"] or 512
    tensors = _convert_tensors(folder, config, own, split_kv_b)
    if "rope_parameters" in config:
        _add_rope(config, keys, tensors)
    if own == "deepseek2":
        suffix, rotary = "_mla" * split_kv_b, config["qk_rope_head_dim"]
        keys |= {"attention.key_length": config["kv_lora_rank"] + rotary, "rope.dimension_count": rotary}
        keys[f"attention.key_length{suffix}"] = config["qk_nope_head_dim"] + rotary
        keys[f"attention.value_length{suffix}"] = config["v_head_dim"]
        keys["expert_gating_func"] = 2 if config["model_type"] == "deepseek_v3" else 1
    return {"general.architecture": own} | {f"{own}.{key}": value for key, value in keys.items()}, tensors


def quantize(tensors, kind):
    """All matrices that it can hold, but the routers'."""
    size = gguf.GGML_QUANT_SIZES[kind][0]
    return {
        name: (gguf.quantize(x, kind), kind) if x.ndim > 1 and x.shape[-1] % size == 0 and "_inp" not in name else x
        for name, x in tensors.items()
    }


def random_blocks(shape, kind):
    """For any quantized type, also those that the library cannot make. Every 16 bits are a finite float16."""
    size, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (*shape[:-1], shape[-1] // size * num_bytes), np.uint8)
    data[..., 1::2] &= 0xBF
    return data, kind


def _convert_tensors(folder, config, own, split_kv_b):
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == own)
    names, tensors, experts = gguf.get_tensor_name_map(architecture, 8), {}, defaultdict(dict)
    for name, x in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts[match[1] + match[3]][int(match[2])] = x
        elif own == "llama" and re.search(r"\.[qk]_proj\.", name):
            halves = x.reshape(-1, 2, _head_dim(config) // 2, *x.shape[1:])
            tensors[name] = np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(x.shape)
        elif "kv_b_proj" in name and split_kv_b:
            heads = x.reshape(config["num_attention_heads"], -1, x.shape[1])
            keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
            tensors |= {name.replace("kv_b", "k_b"): keys.transpose(0, 2, 1), name.replace("kv_b", "v_b"): values}
        elif own.startswith("gemma") and "norm" in name:
            tensors[name] = x + 1
        else:
            tensors[name.replace("correction_bias", "correction.bias")] = x.T if ".c_" in name else x
    for name, members in experts.items():
        name = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", name)
        tensors[name] = np.stack([members[index] for index in range(len(members))])
    return {names.get_name(name, (".weight", ".bias")): x for name, x in tensors.items()}


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _add_rope(config, keys, tensors):
    rope, dim = config["rope_parameters"], _head_dim(config)
    if "full_attention" in rope:
        keys["rope.freq_base_swa"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    keys["rope.freq_base"] = float(rope["rope_theta"])
    keys["rope.dimension_count"] = int(dim * rope.get("partial_rotary_factor", 1))
    keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    match rope["rope_type"]:
        case "linear" | "yarn":
            keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
            keys["rope.scaling.yarn_beta_fast"] = rope.get("beta_fast")
            keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim", 0) / 10 or None
        case "llama3":
            tensors["rope_freqs.weight"] = (
                rope["rope_theta"] ** -(torch.arange(0, dim, 2) / dim) / _frequencies(config, "llama3")[0]
            ).numpy()
        case "longrope":
            keys["rope.scaling.attn_factor"] = _frequencies(config, "longrope")[1]
            for length in ("short", "long"):
                tensors[f"rope_factors_{length}.weight"] = np.array(rope[f"{length}_factor"], np.float32)


def _frequencies(config, kind):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS[kind](AutoConfig.for_model(**config))
