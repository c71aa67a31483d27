"""DeepSeek-V3 and R1: V2 with a sigmoid router, whose load is balanced by a bias."""

from typing import Annotated, ClassVar, Literal

import torch
from msgspec import Meta

from headlong.kernels.data import Router
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.base import Config
from headlong.models.deepseek_v2 import DeepseekConfig, DeepseekV2
from headlong.types.options import Count


class DeepseekV3Config(DeepseekConfig, frozen=True, kw_only=True):
    group_best: ClassVar[int] = 2

    max_position_embeddings: Count = 4096
    first_k_dense_replace: int = 3
    n_group: Count | None = 8
    topk_group: Count | None = 4
    routed_scaling_factor: Positive = 2.5
    norm_topk_prob: bool = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    num_nextn_predict_layers: Annotated[int, Meta(ge=0, le=64)] = 1

    @property
    def unused(self) -> list[str]:
        """The multi-token prediction (MTP) layers are stored after the model's own."""
        later = range(self.num_hidden_layers, self.num_hidden_layers + self.num_nextn_predict_layers)
        return [*super().unused, *(f"model.layers.{layer}.*" for layer in later)]


class DeepseekV3(DeepseekV2):
    config_type: ClassVar[type[Config]] = DeepseekV3Config
    config: DeepseekV3Config

    def load_router(self, weights: Weights) -> Router:
        bias = weights.tensor("gate.e_score_correction_bias", self.config.n_routed_experts, dtype=torch.float32)
        router = super().load_router(weights)
        return router._replace(bias=bias, sigmoid=True, normalize=self.config.norm_topk_prob)
