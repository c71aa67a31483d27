"""Gemma 4's tower. Images keep their aspect, and a token is the mean of a square of patches."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from headlong.kernels.data import Batch, Norm, ValueRule
from headlong.layers.attention import Attention, Heads
from headlong.layers.block import Block, Normalized
from headlong.layers.linear import Linear, Picks, Width, take_runs
from headlong.layers.mlp import ACTIVATIONS, ActivationName
from headlong.layers.norm import RMSNorm, UnitNorm
from headlong.layers.patches import ClippedLinear, Patches, axial_rotations, look_up, pool
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.llama import Epsilon
from headlong.models.vision.base import TowerConfig, VisionTower
from headlong.parallel.tensor_parallel import Cut
from headlong.types.images import TowerKind
from headlong.types.options import Count


class Gemma4TowerConfig(TowerConfig, frozen=True, kw_only=True):
    kind: ClassVar[TowerKind] = "gemma4"
    probes = "vision_tower.patch_embedder.position_embedding_table", "embed_vision.embedding_projection.weight"

    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    rms_norm_eps: Epsilon = 1e-6
    rope_theta: Positive = 100.0
    attention_bias: Literal[False] = False
    pooling_kernel_size: Count = 3
    position_embedding_size: Count = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False
    is_bidirectional: bool

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        attention = (raw.get("text_config") or {}).get("use_bidirectional_attention")
        return super().normalize(raw) | {"is_bidirectional": attention == "vision"}

    @property
    def heads(self) -> Heads:
        return Heads(self.num_attention_heads, self.num_key_value_heads, self.head_dim)

    @property
    def merge_size(self) -> int:
        return self.pooling_kernel_size

    @property
    def traits(self) -> dict[str, Any]:
        max_side = self.position_embedding_size * self.patch_size
        return {"max_tokens": 1120, "max_side": max_side, "is_bidirectional": self.is_bidirectional}


class _HeadNorm(UnitNorm):
    """An RMSNorm for heads whose dimensions are held in the order of `_paired`."""

    def __init__(self, weights: Weights, dim: int, eps: float) -> None:
        reorder = functools.partial(take_runs, _paired(range(dim), dim))
        self.norm = Norm(weights.tensor("weight", dim, dtype=torch.float32, transform=reorder), None, eps)


class Gemma4Tower(VisionTower):
    config_type = Gemma4TowerConfig
    config: Gemma4TowerConfig
    sees_only_in_windows = True

    def load(self, weights: Weights, width: int) -> None:
        config, hidden, tower = self.config, self.config.hidden_size, weights / "vision_tower"
        embedder = tower / "patch_embedder"
        self._embed = Linear(embedder.exact, 3 * config.patch_size**2, {"input_proj": hidden})
        self._positions = embedder.tensor("position_embedding_table", 2, config.position_embedding_size, hidden)
        self.layers = [self._load_block(tower / "encoder.layers" / layer) for layer in range(config.num_hidden_layers)]
        names = ("std_bias", "std_scale") if config.standardize else ()
        self._standard = [tower.tensor(name, hidden, dtype=torch.float32) for name in names]
        self._norm = UnitNorm(self.kernels, hidden, config.rms_norm_eps)
        self._projection = Linear(weights / "embed_vision", hidden, {"embedding_projection": width})

    def __call__(self, patches: Patches) -> Tensor:
        config, kernels, places = self.config, self.kernels, patches.places[:, ::-1]  # columns come first
        frequencies = self.frequencies(config.head_dim // 4).expand(2, -1)
        batch = patches.batch._replace(rotations=axial_rotations(places, frequencies, kernels.device))
        stream = self._embed(2 * (patches.pixels - 0.5), batch)
        update: Tensor | None = look_up(self._positions[0], places[:, 0]) + look_up(self._positions[1], places[:, 1])
        for block in self.layers:
            stream, update = block(stream, update, batch)
        tokens = pool(kernels.add(stream, update, stream), config.merge_size**2) * config.hidden_size**0.5
        if self._standard:
            tokens = (tokens - self._standard[0]) * self._standard[1]
        return self._projection(self._norm(tokens.to(kernels.dtype)), patches.token_batch)

    def _load_block(self, weights: Weights) -> Block:
        before, after, before_mlp, after_mlp = (
            RMSNorm(weights / f"{name}_layernorm", self.config.hidden_size, self.config.rms_norm_eps)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        hidden, inner = self.config.hidden_size, weights.tp_group.cut_width(self.config.intermediate_size)
        up = self._load_linear(weights / "mlp", hidden, {"gate_proj": inner, "up_proj": inner})
        down = self._load_linear(weights / "mlp", inner, {"down_proj": hidden})
        activate = functools.partial(self.kernels.activate, activation=ACTIVATIONS[self.config.hidden_activation])

        def mlp(x: Tensor, batch: Batch) -> Tensor:
            return down(activate(up(x, batch), gated=True), batch)

        attention = self._load_attention(weights / "self_attn")
        return Block((before, Normalized(attention, after)), (before_mlp, Normalized(mlp, after_mlp)))

    def _load_attention(self, weights: Weights) -> Attention:
        hidden, dim, eps = self.config.hidden_size, self.config.head_dim, self.config.rms_norm_eps
        queries, keys, values = self.config.heads.cut(weights.tp_group)
        turned = [Picks(cut.size, _paired(cut.own, dim)) for cut in (queries, keys)]
        qkv_proj = self._load_linear(weights, hidden, {"q_proj": turned[0], "k_proj": turned[1], "v_proj": values})
        attention = Attention(self.cache, qkv_proj, self._load_linear(weights, queries, {"o_proj": hidden}), None, 1.0)
        attention.norms = _HeadNorm(weights / "q_norm", dim, eps), _HeadNorm(weights / "k_norm", dim, eps)
        attention.value_rule = ValueRule(eps=eps)
        return attention

    def _load_linear(self, weights: Weights, in_features: int | Cut, outputs: Mapping[str, Width]) -> Linear:
        if self.config.use_clipped_linears:
            return ClippedLinear(weights, in_features, outputs)
        return Linear(weights, in_features, {f"{name}.linear": width for name, width in outputs.items()})


def _paired(heads: range, dim: int) -> list[range]:
    """Each half of a head turns for one axis. With its middle quarters exchanged, i pairs with i + dim / 2."""
    size = dim // 4
    return [range(start + at * size, start + (at + 1) * size) for start in heads[::dim] for at in (0, 2, 1, 3)]
