"""SigLIP's encoder, with the projectors of Gemma 3 and of SmolVLM (Idefics 3). Every image is a square of one size."""

import math
from typing import Any, ClassVar

from torch import Tensor

from headlong.layers.block import Block
from headlong.layers.linear import Linear
from headlong.layers.norm import LayerNorm, RMSNorm
from headlong.layers.patches import PatchEmbedding, Patches, look_up, pool
from headlong.layers.weights import WeightPart, Weights
from headlong.models.llama import Epsilon
from headlong.models.vision.base import TowerConfig, VisionTower
from headlong.types.images import TowerKind
from headlong.types.options import Count


class SiglipConfig(TowerConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    image_size: Count = 224
    layer_norm_eps: Epsilon = 1e-6

    def __post_init__(self) -> None:
        if not self.merge_size or self.side % self.merge_size:
            raise ValueError("an image's patches must divide evenly among its tokens")

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size

    @property
    def traits(self) -> dict[str, Any]:
        return {"image_size": self.image_size, "max_tokens": (self.side // self.merge_size) ** 2}


class Siglip(VisionTower):
    config: SiglipConfig

    def load_encoder(self, weights: Weights) -> None:
        config, hidden, eps = self.config, self.config.hidden_size, self.config.layer_norm_eps
        self._embed = PatchEmbedding(weights / "embeddings.patch_embedding", hidden, [config.patch_size] * 2, bias=True)
        self._positions = weights.tensor("embeddings.position_embedding.weight", config.side**2, hidden)
        self.layers = [
            Block(
                (
                    LayerNorm(own / "layer_norm1", hidden, eps),
                    self.load_attention(own / "self_attn", "out_proj", bias=True),
                ),
                (LayerNorm(own / "layer_norm2", hidden, eps), self.load_mlp(own / "mlp", "fc1", "fc2")),
            )
            for own in (weights / "encoder.layers" / layer for layer in range(config.num_hidden_layers))
        ]
        self._norm = LayerNorm(weights / "post_layernorm", hidden, eps)

    def encode(self, patches: Patches) -> Tensor:
        rows, columns = patches.places.T
        stream = self._embed(patches.pixels)
        update: Tensor | None = look_up(self._positions, rows * self.config.side + columns)
        for block in self.layers:
            stream, update = block(stream, update, patches.batch)
        return self._norm(stream, update, patches.batch)


class Gemma3TowerConfig(SiglipConfig, frozen=True, kw_only=True):
    kind: ClassVar[TowerKind] = "gemma3"
    probes = "vision_tower.post_layernorm.weight", "multi_modal_projector.mm_soft_emb_norm.weight"

    hidden_size: Count = 768
    num_attention_heads: Count = 12
    mm_tokens_per_image: Count

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(raw) | {"mm_tokens_per_image": raw.get("mm_tokens_per_image", 256)}

    @property
    def merge_size(self) -> int:
        return self.side // math.isqrt(self.mm_tokens_per_image)

    @property
    def traits(self) -> dict[str, Any]:
        return super().traits | {"is_bidirectional": True}


class Gemma3Tower(Siglip):
    config_type = Gemma3TowerConfig

    def load(self, weights: Weights, width: int) -> None:
        self.load_encoder(weights / "vision_tower")
        own, hidden = weights / "multi_modal_projector", self.config.hidden_size
        self._token_norm = RMSNorm(own / "mm_soft_emb_norm", hidden, self.config.layer_norm_eps, offset=1)
        self._projection = own.matrix(WeightPart("mm_input_projection_weight", (width, hidden), transposed=True))

    def __call__(self, patches: Patches) -> Tensor:
        tokens = pool(self.encode(patches), self.config.merge_size**2).to(self.kernels.dtype)
        return self.kernels.linear(self._token_norm(tokens, None, patches.token_batch), self._projection)


class Idefics3TowerConfig(SiglipConfig, frozen=True, kw_only=True):
    kind: ClassVar[TowerKind] = "idefics3"
    probes = "model.vision_model.post_layernorm.weight", "model.connector.modality_projection.proj.weight"

    hidden_size: Count = 1152
    num_attention_heads: Count = 16
    patch_size: Count = 32
    scale_factor: Count

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(raw) | {"scale_factor": raw.get("scale_factor", 2)}

    @property
    def merge_size(self) -> int:
        return self.scale_factor


class Idefics3Tower(Siglip):
    config_type = Idefics3TowerConfig

    def load(self, weights: Weights, width: int) -> None:
        self.load_encoder(weights / "model.vision_model")
        self._merged = self.config.hidden_size * self.config.merge_size**2
        self._projection = Linear(weights / "model.connector.modality_projection", self._merged, {"proj": width})

    def __call__(self, patches: Patches) -> Tensor:
        return self._projection(self.encode(patches).reshape(-1, self._merged), patches.token_batch)
