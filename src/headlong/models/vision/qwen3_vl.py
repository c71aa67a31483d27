"""The tower of Qwen3-VL and Qwen3.5. Qwen3-VL adds inner layers' outputs to the language model's too (DeepStack)."""

import math
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from headlong.layers.block import Block
from headlong.layers.linear import Linear
from headlong.layers.norm import LayerNorm
from headlong.layers.patches import PatchEmbedding, Patches, axial_rotations, look_up
from headlong.layers.weights import Weights
from headlong.models.base import respell
from headlong.models.vision.base import TowerConfig, VisionTower
from headlong.types.images import TowerKind
from headlong.types.options import Count

_EPS = 1e-6


class QwenTowerConfig(TowerConfig, frozen=True, kw_only=True):
    kind: ClassVar[TowerKind] = "qwen3_vl"
    probes = "visual.pos_embed.weight", "visual.merger.norm.weight"

    hidden_size: Count = 1152
    intermediate_size: Count = 4304
    num_hidden_layers: Count = 27
    num_attention_heads: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: list[int]
    mrope_section: tuple[int, int, int]
    mrope_interleaved: Literal[True] = True

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        text, is_vl = raw.get("text_config") or {}, "qwen3_vl" in str(raw.get("model_type"))
        rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
        own = respell(super().normalize(raw), depth="num_hidden_layers", num_heads="num_attention_heads")
        own = respell(own, in_channels="num_channels") | {"mrope_section": (24, 20, 20) if is_vl else (11, 11, 10)}
        own["deepstack_visual_indexes"] = own.get("deepstack_visual_indexes", [8, 16, 24]) if is_vl else []
        return own | {key: value for key, value in rope.items() if key.startswith("mrope_")}

    @property
    def merge_size(self) -> int:
        return self.spatial_merge_size

    @property
    def traits(self) -> dict[str, Any]:
        return {"frames": self.temporal_patch_size, "max_tokens": 16_384, "has_mrope": True}

    @property
    def num_additions(self) -> int:
        return len(self.deepstack_visual_indexes)


class _Merger:
    """Joins a token's patches, before its norm if `joins_first` and else after."""

    def __init__(self, weights: Weights, config: TowerConfig, width: int, *, joins_first: bool) -> None:
        self._joined, self._joins_first = config.hidden_size * config.merge_size**2, joins_first
        self._norm = LayerNorm(weights / "norm", self._joined if joins_first else config.hidden_size, _EPS)
        self._up = Linear(weights, self._joined, {"linear_fc1": self._joined}, bias=True)
        self._down = Linear(weights, self._joined, {"linear_fc2": width}, bias=True)

    def __call__(self, x: Tensor, patches: Patches) -> Tensor:
        tokens = patches.token_batch
        if self._joins_first:
            x = self._norm(x.reshape(-1, self._joined), None, tokens)
        else:
            x = self._norm(x, None, patches.batch).reshape(-1, self._joined)
        return self._down(self._up.kernels.activate(self._up(x, tokens), "gelu", gated=False), tokens)


class QwenTower(VisionTower):
    config_type = QwenTowerConfig
    config: QwenTowerConfig

    def load(self, weights: Weights, width: int) -> None:
        config, hidden, weights = self.config, self.config.hidden_size, weights / "visual"
        kernel = config.temporal_patch_size, config.patch_size, config.patch_size
        self._embed = PatchEmbedding(weights / "patch_embed.proj", hidden, kernel, bias=True)
        self._positions = weights.tensor(
            "pos_embed.weight", config.num_position_embeddings, hidden, dtype=torch.float32
        )
        self.layers = [self._load_block(weights / "blocks" / layer) for layer in range(config.num_hidden_layers)]
        self._merger = _Merger(weights / "merger", config, width, joins_first=False)
        self._inner_mergers = {
            layer: _Merger(weights / "deepstack_merger_list" / number, config, width, joins_first=True)
            for number, layer in enumerate(config.deepstack_visual_indexes)
        }

    def mrope_axes(self, num_pairs: int) -> list[int]:
        return [pair % 3 if pair < 3 * self.config.mrope_section[pair % 3] else 0 for pair in range(num_pairs)]

    def __call__(self, patches: Patches) -> Tensor:
        kernels, frequencies = self.kernels, self.frequencies(self.config.heads.dim // 4).expand(2, -1)
        batch = patches.batch._replace(rotations=axial_rotations(patches.places, frequencies, kernels.device))
        stream, additions = self._embed(patches.pixels), []
        update: Tensor | None = self._interpolate_positions(patches).to(kernels.dtype)
        for layer, block in enumerate(self.layers):
            stream, update = block(stream, update, batch)
            if layer in self._inner_mergers:
                stream, update = kernels.add(stream, update, stream), None
                additions.append(self._inner_mergers[layer](stream, patches))
        return torch.cat([self._merger(kernels.add(stream, update, stream), patches), *additions], dim=1)

    def _interpolate_positions(self, patches: Patches) -> Tensor:
        """The learned square of position embeddings is stretched over each image, corner to corner."""
        side = math.isqrt(self.config.num_position_embeddings)
        exact = (patches.places * (side - 1) / np.maximum(patches.grids - 1, 1)).astype(np.float32)
        below, beyond = exact.astype(np.int32), exact % 1
        taps = [(below, 1 - beyond), (np.minimum(below + 1, side - 1), beyond)]
        total = self._positions.new_zeros(len(exact), self.config.hidden_size)
        for rows, row_weights in taps:
            for columns, column_weights in taps:
                weights = torch.from_numpy(row_weights[:, :1] * column_weights[:, 1:]).to(
                    total.device, non_blocking=True
                )
                total += look_up(self._positions, rows[:, 0] * side + columns[:, 1]).mul_(weights)
        return total

    def _load_block(self, weights: Weights) -> Block:
        hidden = self.config.hidden_size
        return Block(
            (
                LayerNorm(weights / "norm1", hidden, _EPS),
                self.load_attention(weights / "attn", "proj", bias=True, fused="qkv"),
            ),
            (LayerNorm(weights / "norm2", hidden, _EPS), self.load_mlp(weights / "mlp", "linear_fc1", "linear_fc2")),
        )
