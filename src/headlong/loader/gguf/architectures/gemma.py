"""Gemma 2 and later."""

from headlong.loader.gguf import names
from headlong.loader.gguf.architectures import Recipe
from headlong.loader.gguf.settings import FULL, Json, Settings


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


def _gemma(config: Json, layers_of_27b: int) -> Recipe:
    """No key holds the queries' scale. It is by head_dim in all but the largest size."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] / config["num_attention_heads"] if is_27b else config["head_dim"]
    return Recipe(config | {"query_pre_attn_scalar": scalar}, names.llama(names.SANDWICH), plus_one=".*norm")
