"""MiniMax-M2 to M2.7: Mixtral with a sigmoid router, norms across all queries and keys, and partly rotary heads."""

from typing import Annotated, Any, ClassVar, Literal

import torch
from msgspec import Meta

from headlong.kernels.data import Router
from headlong.layers.weights import Weights
from headlong.models.base import respell
from headlong.models.llama import Epsilon
from headlong.models.mixtral import Mixtral, MixtralConfig
from headlong.types.options import Count


class MiniMaxM2Config(MixtralConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 5e6
    partly_rotary: ClassVar[bool] = True

    max_position_embeddings: Count = 196_608
    head_dim: Count | None = 128
    rms_norm_eps: Epsilon = 1e-6
    num_local_experts: Count = 256
    num_experts_per_tok: Count = 8
    num_mtp_modules: Annotated[int, Meta(ge=0, le=64)] = 0
    # The published configs have these, and transformers runs no other values.
    sliding_window: None = None
    attn_type_list: list[Literal[1]] | None = None
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        if rotary_dim := raw.get("rotary_dim"):
            raw = {"partial_rotary_factor": rotary_dim / (raw.get("head_dim") or cls.default("head_dim"))} | raw
        return super().normalize(respell(raw, num_experts="num_local_experts"))

    @property
    def unused(self) -> list[str]:
        """Any layers for multi-token prediction. The published configs count three, which were not released."""
        later = range(self.num_hidden_layers, self.num_hidden_layers + self.num_mtp_modules)
        return [*super().unused, *(f"model.layers.{layer}.*" for layer in later)]


class MiniMaxM2(Mixtral):
    config_type = MiniMaxM2Config
    wide_qk_norm = True

    def load_router(self, weights: Weights) -> Router:
        bias = weights.tensor("e_score_correction_bias", self.config.num_local_experts, dtype=torch.float32)
        return super().load_router(weights)._replace(bias=bias, sigmoid=True)
