"""ModernBERT: a pre-norm encoder with RoPE and gated MLPs, most of whose layers see only a window to both sides."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.attention import Attention
from headlong.layers.block import Block
from headlong.layers.dense import Dense
from headlong.layers.linear import Embedding, Linear
from headlong.layers.mlp import ACTIVATIONS, MLP, ActivationName
from headlong.layers.norm import LayerNorm, NoNorm
from headlong.layers.weights import Weights
from headlong.models.base import Lengths, Model, respell
from headlong.models.llama import WindowedConfig, ropes_by_layer_type
from headlong.types.options import Count
from headlong.types.pooling import PoolingMode


class ModernBertConfig(WindowedConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 8192
    hidden_act: ActivationName = "gelu"
    norm_eps: Annotated[float, Meta(ge=0)] = 1e-5
    norm_bias: bool = False
    global_attn_every_n_layers: Count = 3
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: ActivationName = "gelu"

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        full, sliding = ropes_by_layer_type(raw)
        full = {"rope_theta": raw.get("global_rope_theta", 160_000.0)} | full
        theta = raw.get("local_rope_theta", 10_000.0) or full["rope_theta"]
        sliding = {"rope_theta": theta} | sliding | (raw.get("rope_scaling") or {})
        raw = respell(raw, hidden_activation="hidden_act")
        own = {"sliding_window": raw.get("local_attention", 128), "is_causal": True}
        return super().normalize(cls.two_ropes(raw | own, full, sliding))

    def slides_by_default(self, layer: int) -> bool:
        return layer % self.global_attn_every_n_layers != 0

    @property
    def is_bidirectional(self) -> bool:
        return True

    @property
    def classifier_mode(self) -> PoolingMode:
        return self.classifier_pooling

    @property
    def unused(self) -> list[str]:
        return ["decoder.*", *(() if self.pooler and self.pooler.has_classifier else ("head.*", "classifier.*"))]


class ModernBert(Model):
    config_type = ModernBertConfig
    config: ModernBertConfig
    renames: ClassVar[Mapping[str, str]] = {r"^model\.": ""}

    def __init__(self, config: ModernBertConfig, weights: Weights, lengths: Lengths) -> None:
        super().__init__(config, weights, lengths)
        tables, layers = weights / "embeddings", range(config.num_hidden_layers)
        self.embed_tokens = Embedding(self.place(tables / "tok_embeddings", 0), config.vocab_size, config.hidden_size)
        self.embed_norm = self.load_norm(tables / "norm")
        ropes = {rope for layer in layers if (rope := config.rope_of(layer))}
        self._rotations = {repr(own): own.rotations(config.heads.dim, lengths, self.kernels.device) for own in ropes}
        self.layers = [self.load_block(self.place(weights / "layers" / layer, layer), layer) for layer in layers]
        self.norm = self.load_norm(weights / "final_norm")

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return self.embed_norm(self.embed_tokens.look_up(batch), None, batch), None

    def load_classifier(self, weights: Weights, num_labels: int) -> list[Dense]:
        config, hidden, norm = self.config, self.config.hidden_size, self.load_norm(weights / "head.norm")
        weights.norms.pop()  # no adapter reaches the head
        activation = ACTIVATIONS[config.classifier_activation]
        first = Dense(weights / "head.dense", hidden, hidden, activation, bias=config.classifier_bias, norm=norm)
        return [first, Dense(weights / "classifier", hidden, num_labels)]

    def load_norm(self, weights: Weights) -> LayerNorm:
        return LayerNorm(weights, self.config.hidden_size, self.config.norm_eps, bias=self.config.norm_bias)

    def load_block(self, weights: Weights, layer: int) -> Block:
        config, hidden = self.config, self.config.hidden_size
        heads, width = config.heads.cut(self.tp_group), self.tp_group.cut_width(config.intermediate_size)
        attention = Attention(
            self.shared_cache(layer),
            Linear(weights / "attn", hidden, {"Wqkv": heads}, bias=config.attention_bias),
            Linear(weights / "attn", heads[0], {"Wo": hidden}, bias=config.attention_bias),
            self._rotations[repr(config.rope_of(layer))],
            config.heads.dim**-0.5,
            radius=config.window_radius if config.slides(layer) else None,
        )
        up = Linear(weights / "mlp", hidden, {"Wi": [width, width]}, bias=config.mlp_bias)
        mlp = MLP(up, Linear(weights / "mlp", width, {"Wo": hidden}, bias=config.mlp_bias), config.hidden_act)
        first_norm = self.load_norm(weights / "attn_norm") if layer else NoNorm(self.kernels)
        return Block((first_norm, attention), (self.load_norm(weights / "mlp_norm"), mlp))
