"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a clamped SwiGLU."""

from typing import Any, ClassVar, Literal

import torch

from headlong.kernels.data import ClampedSwiGLU
from headlong.layers.attention import load_sinks
from headlong.layers.block import Layer
from headlong.layers.experts import Experts, load_router
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.base import respell
from headlong.models.llama import Epsilon, Llama, WindowedConfig
from headlong.types.options import Count

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(WindowedConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 150_000.0
    has_experts: ClassVar[bool] = True
    overflows_float16: ClassVar[bool] = True

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131_072
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Epsilon = 1e-5
    attention_bias: bool = True
    sliding_window: Count | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok exceeds num_local_experts")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        rope = {"rope_parameters": raw.get("rope_parameters") or _YARN}
        return super().normalize(respell(raw, num_experts="num_local_experts") | rope)

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


class GptOss(Llama):
    config_type = GptOssConfig
    config: GptOssConfig
    interleaves_experts = True

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        attention = self.load_grouped_attention(weights, layer)
        attention.sinks = load_sinks(weights, "sinks", self.config.num_attention_heads)
        return attention

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        config, weights, count = self.config, block / "mlp", self.config.num_local_experts
        router = load_router(weights, count, config.hidden_size, config.num_experts_per_tok, "router")
        router = router._replace(normalize=True, logit_bias=weights.tensor("router.bias", count, dtype=torch.float32))
        clamped = ClampedSwiGLU(config.swiglu_alpha, config.swiglu_limit)
        return Experts(weights, router, config.intermediate_size, clamped=clamped, bias=True)
