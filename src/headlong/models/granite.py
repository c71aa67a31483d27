"""Granite: Llama with multipliers on its embeddings, attention scores, layers' outputs and logits.

Granite multiplies each layer's output by `residual_multiplier`. Here the residual stream is divided by that instead,
which only the embeddings and the norms' epsilon need to know.
"""

from typing import ClassVar

import torch
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.block import Layer
from headlong.layers.norm import RMSNorm
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.base import Config, Lengths
from headlong.models.llama import Llama, LlamaConfig


class GraniteConfig(LlamaConfig, frozen=True, kw_only=True):
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class Granite(Llama):
    config_type: ClassVar[type[Config]] = GraniteConfig
    config: GraniteConfig
    wide_stream = True  # it is several times larger than in training

    def __init__(self, config: GraniteConfig, weights: Weights, lengths: Lengths) -> None:
        super().__init__(config, weights, lengths)
        scale = config.embedding_multiplier / config.residual_multiplier
        self._input_scale = torch.full((1, 1), scale, dtype=torch.float32, device=self.kernels.device)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Unlike an `Embedding`'s own scale, this one applies to soft prompts too."""
        x = self.kernels.widen(self.embed_tokens.look_up(batch))
        return self.kernels.gate(x, self._input_scale.expand(len(x), 1), "identity"), None

    def load_norm(self, weights: Weights, size: int, scale: float = 1.0) -> RMSNorm:
        return RMSNorm(weights, size, self.config.rms_norm_eps / self.config.residual_multiplier**2, scale=scale)

    def load_final_norm(self, weights: Weights) -> RMSNorm:
        return self.load_norm(weights, self.config.hidden_size, 1 / self.config.logits_scaling)

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        attention = self.load_grouped_attention(weights, layer)
        attention.scale = self.config.attention_multiplier
        return attention
