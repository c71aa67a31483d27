"""Builds the tables from llama.cpp's tensor names to a family's.

An entry with no closing .weight or .bias stands for both. `{depth}` is a layer's number among the MTP layers.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

Names: TypeAlias = dict[str, str]

PROJECTIONS, NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
ROUTER_BIAS = "exp_probs_b.bias"
# A norm after attention and after the MLP, as well as before each.
SANDWICH = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def in_layers(names: Mapping[str, str], family: str = "model.layers", gguf: str = "blk") -> Names:
    return {f"{gguf}.{{layer}}.{key}": f"{family}.{{layer}}.{name}" for key, name in names.items()}


def moved(names: Mapping[str, str], family: str) -> Names:
    """For MTP layers that a family keeps in a list of their own."""
    return {key: name.replace("model.layers.{layer}", f"{family}.{{depth}}") for key, name in names.items()}


def within(module: str, names: Mapping[str, str]) -> Names:
    return {key: f"{module}.{name}" for key, name in names.items()}


def mlp(module: str, suffix: str = "", names: Sequence[str] = PROJECTIONS) -> Names:
    """The suffix is `_exps` for routed experts, and `_shexp` for shared ones."""
    return {f"ffn_{part}{suffix}": f"{module}.{name}" for part, name in zip(("gate", "up", "down"), names, strict=True)}


def moe(module: str, names: Sequence[str] = PROJECTIONS, shared: str = "shared_experts") -> Names:
    router = within(module, {"ffn_gate_inp": "gate", ROUTER_BIAS: "gate.e_score_correction_bias"})
    return router | mlp(f"{module}.experts.{{expert}}", "_exps", names) | mlp(f"{module}.{shared}", "_shexp")


def llama(*changes: Mapping[str, str], **others: str) -> Names:
    """Llama's names, with those of Qwen's norms and DeepSeek's experts, and then these changes to a layer's."""
    attention = {f"attn_{part}": f"{part}_proj" for part in "qkv"}
    attention |= {"attn_q_norm": "q_norm", "attn_k_norm": "k_norm", "attn_output": "o_proj"}
    layer = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    for more in (within("self_attn", attention), mlp("mlp"), moe("mlp"), *changes, others):
        layer |= more
    return {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"} | in_layers(layer)
