"""The base of a vision tower: a transformer over an image's patches, and a projector from them to tokens."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import torch
from msgspec import Struct
from torch import Tensor

from headlong.layers.attention import Attention, Heads
from headlong.layers.block import Block
from headlong.layers.linear import Linear
from headlong.layers.mlp import MLP, ActivationName
from headlong.layers.patches import Patches
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.parallel.tensor_parallel import TensorParallelGroup
from headlong.types.errors import OptionError
from headlong.types.images import TowerKind, VisionInfo
from headlong.types.limits import CrossCache
from headlong.types.options import Count


class TowerConfig(Struct, frozen=True, kw_only=True):
    """The settings in `vision_config`, and those beside it that shape the projector."""

    kind: ClassVar[TowerKind]
    probes: ClassVar[tuple[str, str]]  # a tensor of the encoder, and one of the projector

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    patch_size: Count = 16
    num_channels: Literal[3] = 3
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    rope_theta: Positive = 10_000.0
    rope_type: Literal["axial", "default"] = "axial"

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        own = raw["vision_config"]
        return {key: value for key, value in (own | (own.get("rope_parameters") or {})).items() if value is not None}

    @property
    def heads(self) -> Heads:
        return Heads(self.num_attention_heads, self.num_attention_heads, self.hidden_size // self.num_attention_heads)

    @property
    def merge_size(self) -> int:
        raise NotImplementedError

    @property
    def traits(self) -> dict[str, Any]:
        """The fields of `VisionInfo` that depend on the family. `max_tokens` is its default."""
        raise NotImplementedError

    @property
    def num_additions(self) -> int:
        """How many of the language model's first layers have more of the tower's outputs added to theirs."""
        return 0

    def describe(self, width: int, layers: int, max_tokens: int | None, max_model_len: int) -> VisionInfo:
        """For a language model of this width and depth."""
        traits, cost = self.traits, self.hidden_size**2 * self.num_hidden_layers / (width**2 * layers)
        if not traits.get("image_size"):
            traits["max_tokens"] = min(max_tokens or traits["max_tokens"], max_model_len)
        elif max_tokens and max_tokens < traits["max_tokens"]:
            raise OptionError(f"max_image_tokens={max_tokens} is below the {traits['max_tokens']} of each image here")
        merge = self.merge_size
        return VisionInfo(
            kind=self.kind, patch_size=self.patch_size, merge_size=merge, token_cost=cost * merge**2, **traits
        )


class VisionTower(ABC):
    """Its attention is the usual paged one. Its layers take turns with one cache, which lasts for one pass."""

    config_type: ClassVar[type[TowerConfig]]
    sees_only_in_windows = False  # a bidirectional image is so only in the language model's sliding-window layers

    layers: list[Block]

    def __init__(self, config: TowerConfig, weights: Weights, width: int) -> None:
        """`width` is the language model's. Shards divide the tower if they can divide its heads."""
        self.config, self.kernels, self.held = config, weights.kernels, weights.held
        self.first_projection, self.width = len(weights.projections), width * (1 + config.num_additions)
        if config.heads.key_values % weights.tp_group.count:
            weights = dataclasses.replace(weights, tp_group=TensorParallelGroup())
        self.cache = config.heads.cache(weights.tp_group, CrossCache())
        self.load(weights.fine, width)

    @abstractmethod
    def load(self, weights: Weights, width: int) -> None:
        """Declares the weights."""

    @abstractmethod
    def __call__(self, patches: Patches) -> Tensor:
        """[tokens, self.width]: each token's embedding, and then its additions."""

    def mrope_axes(self, num_pairs: int) -> list[int]:
        """For each rotary pair of the language model: 0 if it turns by time, 1 by rows and 2 by columns."""
        raise NotImplementedError

    @contextlib.contextmanager
    def one_layer(self) -> Iterator[None]:
        """For warm-up."""
        layers, self.layers = self.layers, self.layers[:1]
        try:
            yield
        finally:
            self.layers = layers

    def load_attention(self, weights: Weights, output: str, *, bias: bool, fused: str | None = None) -> Attention:
        heads, hidden = self.config.heads, self.config.hidden_size
        cuts = heads.cut(weights.tp_group)
        widths = {fused: cuts} if fused else dict(zip(("q_proj", "k_proj", "v_proj"), cuts, strict=True))
        qkv_proj, o_proj = (
            Linear(weights, hidden, widths, bias=bias),
            Linear(weights, cuts[0], {output: hidden}, bias=bias),
        )
        return Attention(self.cache, qkv_proj, o_proj, None, heads.dim**-0.5)

    def load_mlp(self, weights: Weights, up: str, down: str) -> MLP:
        """With biases, and no gate."""
        hidden, inner = self.config.hidden_size, weights.tp_group.cut_width(self.config.intermediate_size)
        linears = Linear(weights, hidden, {up: inner}, bias=True), Linear(weights, inner, {down: hidden}, bias=True)
        return MLP(*linears, self.config.hidden_act)

    def frequencies(self, count: int) -> Tensor:
        return 1.0 / self.config.rope_theta ** (torch.arange(count, dtype=torch.float32, device="cpu") / count)
