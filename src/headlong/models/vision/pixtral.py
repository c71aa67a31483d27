"""Pixtral's encoder, with the projector of Mistral 3. Images keep their aspect."""

from typing import Any, ClassVar, Literal

from torch import Tensor

from headlong.layers.block import Block
from headlong.layers.linear import Linear
from headlong.layers.mlp import ACTIVATIONS, MLP, ActivationName
from headlong.layers.norm import RMSNorm
from headlong.layers.patches import PatchEmbedding, Patches, axial_rotations
from headlong.layers.weights import Weights
from headlong.models.llama import Epsilon
from headlong.models.vision.base import TowerConfig, VisionTower
from headlong.types.images import TowerKind
from headlong.types.options import Count

_EPS = 1e-5
_OUTER = ("spatial_merge_size", "projector_hidden_act", "multimodal_projector_bias", "vision_feature_layer")


class PixtralConfig(TowerConfig, frozen=True, kw_only=True):
    kind: ClassVar[TowerKind] = "mistral3"
    probes = "vision_tower.ln_pre.weight", "multi_modal_projector.norm.weight"

    hidden_size: Count = 1024
    intermediate_size: Count = 4096
    num_hidden_layers: Count = 24
    num_attention_heads: Count = 16
    image_size: Count = 1024  # of the longer side, at most
    hidden_act: ActivationName = "gelu"
    spatial_merge_size: Count = 2
    projector_hidden_act: ActivationName = "gelu"
    multimodal_projector_bias: bool = False
    vision_feature_layer: Literal[-1] = -1
    projector_eps: Epsilon

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        text = raw.get("text_config") or {}
        eps = text.get("rms_norm_eps", 1e-5 if text.get("model_type") == "ministral3" else 1e-6)
        return super().normalize(raw) | {key: raw[key] for key in _OUTER if key in raw} | {"projector_eps": eps}

    @property
    def merge_size(self) -> int:
        return self.spatial_merge_size

    @property
    def traits(self) -> dict[str, Any]:
        tokens = -(-self.image_size // (self.patch_size * self.merge_size))
        return {"max_tokens": tokens**2, "max_side": self.image_size}


class Pixtral(VisionTower):
    config_type = PixtralConfig
    config: PixtralConfig

    def load(self, weights: Weights, width: int) -> None:
        config, hidden, tower = self.config, self.config.hidden_size, weights / "vision_tower"
        self._embed = PatchEmbedding(tower / "patch_conv", hidden, [config.patch_size] * 2, bias=False)
        self._first_norm = RMSNorm(tower / "ln_pre", hidden, _EPS)
        self.layers = [self._load_block(tower / "transformer.layers" / i) for i in range(config.num_hidden_layers)]
        own, bias = weights / "multi_modal_projector", config.multimodal_projector_bias
        self._norm = RMSNorm(own / "norm", hidden, config.projector_eps)
        self._merge = Linear(own / "patch_merger", hidden * config.merge_size**2, {"merging_layer": hidden})
        self._up = Linear(own, hidden, {"linear_1": width}, bias=bias)
        self._down = Linear(own, width, {"linear_2": width}, bias=bias)

    def __call__(self, patches: Patches) -> Tensor:
        config, tokens = self.config, patches.token_batch
        frequencies = self.frequencies(config.heads.dim // 2).view(-1, 2).T  # rows and columns take turns
        batch = patches.batch._replace(rotations=axial_rotations(patches.places, frequencies, self.kernels.device))
        stream = self._first_norm(self._embed(patches.pixels), None, batch)
        update: Tensor | None = None
        for block in self.layers:
            stream, update = block(stream, update, batch)
        by_channel = self._norm(stream, update, batch).unflatten(0, (-1, config.merge_size**2)).mT.flatten(1)
        x = self._up(self._merge(by_channel, tokens), tokens)
        return self._down(self.kernels.activate(x, ACTIVATIONS[config.projector_hidden_act], gated=False), tokens)

    def _load_block(self, weights: Weights) -> Block:
        config, hidden = self.config, self.config.hidden_size
        attention = self.load_attention(weights / "attention", "o_proj", bias=False)
        mlp = MLP.load(weights / "feed_forward", hidden, config.intermediate_size, config.hidden_act)
        return Block(
            (RMSNorm(weights / "attention_norm", hidden, _EPS), attention),
            (RMSNorm(weights / "ffn_norm", hidden, _EPS), mlp),
        )
