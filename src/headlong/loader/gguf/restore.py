"""Undoes what the converter does to a layer's tensors. They go by llama.cpp's names here."""

import math
import re
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import TypeAlias

import torch
from torch import Tensor

from headlong.loader.gguf.architectures import Recipe
from headlong.loader.gguf.settings import Json, Settings
from headlong.loader.gguf.views import (
    Computed,
    HalfStack,
    Interleaved,
    Joined,
    KeysAndValues,
    Permuted,
    Transposed,
    View,
)

Views: TypeAlias = dict[str, View]


def restore_layer(layer: Views, number: int, file: Settings, recipe: Recipe) -> None:
    """Changes `layer` in place."""
    if stack := layer.pop("ffn_gate_up_exps.weight", None):
        layer["ffn_gate_exps.weight"], layer["ffn_up_exps.weight"] = (HalfStack(stack.stored, i) for i in (0, 1))
    if {"attn_qkv.weight", "attn_output.weight"} <= layer.keys() and not recipe.fused_qkv:
        _split_attention(layer, number, file, gated="linear_num_key_heads" in recipe.config)
    if "attn_k_b.weight" in layer:
        _join_latent_halves(layer)
    for part, view in layer.items():
        if recipe.interleaved and part.startswith(("attn_q.", "attn_k.")):
            layer[part] = Interleaved(view, recipe.config["head_dim"])
        elif recipe.plus_one and re.fullmatch(rf"(?:{recipe.plus_one})\.weight", part):
            layer[part] = Computed(view, lambda gain: gain - 1)
    if restore := _BY_FAMILY.get(recipe.config["model_type"]):
        restore(layer, recipe.config)
    _restore_small_tensors(layer)


def _split_attention(layer: Views, number: int, file: Settings, *, gated: bool) -> None:
    """Undoes the converter's --fuse-qkv. Heads may differ by layer, and `gated` queries are twice as wide."""
    fused, counts = layer["attn_qkv.weight"], file.by_layer("attention.head_count")
    shared = file.by_layer("attention.head_count_kv") if file.find("attention.head_count_kv", object) else counts
    if number >= len(counts) or min(heads := counts[number], kv_heads := shared[number]) < 1:
        raise fused.misfit()
    values = kv_heads * (layer["attn_output.weight"].shape[-1] // heads)
    dim = max((fused.shape[0] - values) // (heads * (1 + gated) + kv_heads), 1)
    _split(layer, "attn_qkv", attn_q=heads * (1 + gated) * dim, attn_k=kv_heads * dim, attn_v=values)


def _join_latent_halves(layer: Views) -> None:
    """MLA's kv_b_proj is stored as two tensors. Some files also have it whole."""
    keys, values = layer.pop("attn_k_b.weight"), layer.pop("attn_v_b.weight", None)
    if "attn_kv_b.weight" not in layer:
        if values is None:
            raise keys.header.error("has no attn_v_b beside it")
        layer["attn_kv_b.weight"] = KeysAndValues(keys.stored, values.stored)


def _restore_small_tensors(layer: Views) -> None:
    """The converter adds or removes dimensions of size 1, groups Mamba's norm, and stores -exp(A_log)."""
    for part, view in layer.items():
        size = math.prod(view.shape)
        match part:
            case "ssm_a":
                layer[part] = Computed(view, lambda rates: rates.neg().log(), size)
            case "ssm_d" | "ssm_norm.weight":
                layer[part] = Computed(view, Tensor.float, size)
            case "ssm_conv1d.weight" | "shortconv.conv.weight":
                layer[part] = Computed(view, Tensor.float, view.shape[0], 1, size // view.shape[0])
            case "ffn_gate_inp_shexp.weight":
                layer[part] = Computed(view, Tensor.float, 1, size)


def _gpt2(layer: Views, config: Json) -> None:
    for part, view in layer.items():
        if view.stored.name.startswith("blk.") and len(view.shape) == 2:
            layer[part] = Transposed(view.stored)


def _qwen3_5(layer: Views, config: Json) -> None:
    """Value heads are stored tiled: the first of every key head, then the second of every one, and so on."""
    key_heads, heads, key_dim, dim = _linear_heads(config)
    keys, values = 2 * key_heads * key_dim, heads * dim  # `keys` counts the queries too
    _split(layer, "attn_qkv_gate", attn_qkv=keys + values, attn_gate=values)
    _split(layer, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    if heads == key_heads:
        return
    tiled = dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), (keys, dim)) | {"attn_gate.weight": (0, dim)}
    tiled |= dict.fromkeys(("ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"), (0, 1))
    for part, (first, size) in tiled.items():
        if view := layer.get(part):
            _check_rows(view, end := first + heads * size)
            firsts = range(first, end, size)
            runs = [range(at, at + size) for key in range(key_heads) for at in firsts[key::key_heads]]
            layer[part] = Joined([(view, rows) for rows in (range(first), *runs)])
    if view := layer.get("ssm_out.weight"):
        if view.shape[1:] != (values,):
            raise view.misfit()
        order = torch.arange(values).view(key_heads, -1, dim).transpose(0, 1).flatten()
        layer["ssm_out.weight"] = Permuted(view.stored, order)


def _qwen3_next(layer: Views, config: Json) -> None:
    """The converter sorts in_proj_qkvz, which is interleaved by key head, into two tensors. Its first files did not."""
    if "attn_qkv.weight" in layer and "attn_gate.weight" in layer:
        key_heads, heads, key_dim, dim = _linear_heads(config)
        qkv, gates = layer.pop("attn_qkv.weight"), layer.pop("attn_gate.weight")
        keys, width = key_heads * key_dim, heads // key_heads * dim
        _check_rows(qkv, 2 * keys + heads * dim)
        _check_rows(gates, heads * dim)
        parts = (qkv, 0, key_dim), (qkv, keys, key_dim), (qkv, 2 * keys, width), (gates, 0, width)
        layer["ssm_in.weight"] = Joined(
            [(view, range(at + h * size, at + (h + 1) * size)) for h in range(key_heads) for view, at, size in parts]
        )


def _granite(layer: Views, config: Json) -> None:
    """The shared MLP's two projections become one, under the name of the second."""
    for suffix in (".weight", "_shexp.weight"):
        if f"ffn_up{suffix}" in layer and (gate := layer.pop(f"ffn_gate{suffix}", None)):
            layer[f"ffn_up{suffix}"] = Joined(
                [(each, range(each.shape[0])) for each in (gate, layer[f"ffn_up{suffix}"])]
            )


def _split(layer: Views, fused: str, **widths: int) -> None:
    for leaf in ("weight", "bias"):
        if view := layer.pop(f"{fused}.{leaf}", None):
            _check_rows(view, sum(widths.values()))
            for part, span in zip(widths, pairwise(accumulate(widths.values(), initial=0)), strict=True):
                layer[f"{part}.{leaf}"] = Joined([(view, range(*span))])


def _check_rows(view: View, rows: int) -> None:
    if view.shape[0] != rows:
        raise view.misfit()


def _linear_heads(config: Json) -> list[int]:
    return [config[f"linear_{name}"] for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")]


_BY_FAMILY: dict[str, Callable[[Views, Json], None]] = {
    "gpt2": _gpt2,
    "granitemoe": _granite,
    "granitemoehybrid": _granite,
    "qwen3_5_moe_text": _qwen3_5,
    "qwen3_5_text": _qwen3_5,
    "qwen3_next": _qwen3_next,
}
