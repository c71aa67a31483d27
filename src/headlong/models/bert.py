"""BERT, and the encoders that differ only in names and positions: RoBERTa, XLM-RoBERTa, DistilBERT and MPNet."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.kernels.weights import Matrix
from headlong.layers.attention import Attention, Heads, load_relative_bias
from headlong.layers.block import Block
from headlong.layers.dense import Dense, HeadActivation
from headlong.layers.linear import Embedding, Linear
from headlong.layers.mlp import MLP, ActivationName
from headlong.layers.norm import LayerNorm
from headlong.layers.rotary import Context
from headlong.layers.weights import WeightPart, Weights
from headlong.models.base import Config, Lengths, Model, respell
from headlong.models.llama import Epsilon
from headlong.types.options import Count

_LANGUAGE_MODEL_HEADS = ["cls.*", "lm_head.*", "vocab_transform.*", "vocab_layer_norm.*", "vocab_projector.*"]


class BertConfig(Config, frozen=True, kw_only=True):
    head_modules: ClassVar[tuple[str, str]] = "pooler.dense", "classifier"
    head_activation: ClassVar[HeadActivation] = "tanh"

    max_position_embeddings: Count = 512
    num_attention_heads: Count
    intermediate_size: Count
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    type_vocab_size: Annotated[int, Meta(ge=0, le=1024)] = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    add_cross_attention: Literal[False] = False

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(raw) | {"is_causal": True}  # which these families do not read

    @property
    def is_bidirectional(self) -> bool:
        return True

    @property
    def heads(self) -> Heads:
        return Heads(self.num_attention_heads, self.num_attention_heads, self.hidden_size // self.num_attention_heads)

    @property
    def unused(self) -> list[str]:
        used = self.head_modules if self.pooler and self.pooler.has_classifier else ()
        heads = [f"{name}.*" for name in ("pooler.dense", *self.head_modules) if name not in used]
        return ["embeddings.position_ids", "embeddings.token_type_ids", *_LANGUAGE_MODEL_HEADS, *heads]


class RobertaConfig(BertConfig, frozen=True, kw_only=True):
    head_modules: ClassVar[tuple[str, str]] = "classifier.dense", "classifier.out_proj"

    pad_token_id: Annotated[int, Meta(ge=0)] = 1

    @property
    def padding_position(self) -> int | None:
        return self.pad_token_id

    @property
    def context(self) -> Context:
        positions = self.max_position_embeddings - self.pad_token_id - 1
        return Context(positions, positions, embeddable=positions)


class MPNetConfig(RobertaConfig, frozen=True, kw_only=True):
    relative_attention_num_buckets: Literal[32] = 32

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(raw) | {"type_vocab_size": 0, "pad_token_id": 1}


class DistilBertConfig(BertConfig, frozen=True, kw_only=True):
    head_modules: ClassVar[tuple[str, str]] = "pre_classifier", "classifier"
    head_activation: ClassVar[HeadActivation] = "relu"

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        sizes = {"dim": "hidden_size", "hidden_dim": "intermediate_size", "activation": "hidden_act"}
        raw = respell(raw, **sizes, n_layers="num_hidden_layers", n_heads="num_attention_heads")
        return super().normalize(raw) | {"type_vocab_size": 0, "layer_norm_eps": 1e-12}


class Bert(Model):
    """Each norm comes after its sublayer, and so runs here as the next sublayer's pre-norm."""

    config_type: ClassVar[type[Config]] = BertConfig
    config: BertConfig
    renames: ClassVar[Mapping[str, str]] = {
        r"^(bert|roberta|mpnet|distilbert)\.": "",
        r"LayerNorm\.gamma$": "LayerNorm.weight",
        r"LayerNorm\.beta$": "LayerNorm.bias",
    }

    def __init__(self, config: BertConfig, weights: Weights, lengths: Lengths) -> None:
        super().__init__(config, weights, lengths)
        tables, count = weights / "embeddings", config.num_hidden_layers
        self.embed_tokens = Embedding(self.place(tables / "word_embeddings", 0), config.vocab_size, config.hidden_size)
        self.positions = self.load_table(tables / "position_embeddings", config.max_position_embeddings)
        self.types = None
        if config.type_vocab_size:
            self.types = self.load_table(tables / "token_type_embeddings", config.type_vocab_size)
        self.layers, self.norm, bias = [], self.load_norm(tables), self.load_bias(weights)
        for layer in range(count):
            own = self.place(weights / "encoder.layer" / layer, layer)
            attention = self.norm, self.load_attention(own / "attention", layer, bias)
            mlp = self.load_norm(own / "attention.output"), self.load_mlp(own)
            self.layers.append(Block(attention, mlp, norms_replace=True))
            self.norm = self.load_norm(own / "output")

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        kernels, x = self.kernels, self.embed_tokens.look_up(batch)
        if self.types:
            assert batch.token_types is not None
            kernels.add(x, kernels.embed(batch.token_types, self.types), x)
        return x, kernels.embed(batch.rows.position, self.positions)

    def load_classifier(self, weights: Weights, num_labels: int) -> list[Dense]:
        hidden, (inner, last) = self.config.hidden_size, self.config.head_modules
        first = Dense(weights / inner, hidden, hidden, self.config.head_activation)
        return [first, Dense(weights / last, hidden, num_labels)]

    def load_table(self, weights: Weights, rows: int) -> Matrix:
        return weights.exact.matrix(WeightPart("weight", (rows, self.config.hidden_size)))

    def load_norm(self, weights: Weights) -> LayerNorm:
        return LayerNorm(weights / "LayerNorm", self.config.hidden_size, self.config.layer_norm_eps)

    def load_bias(self, weights: Weights) -> Tensor | None:
        """What all layers add to their attention scores."""
        return None

    def load_attention(self, weights: Weights, layer: int, bias: Tensor | None) -> Attention:
        hidden, heads = self.config.hidden_size, self.config.heads
        width = heads.cut(self.tp_group)[0]
        qkv = Linear(weights / "self", hidden, dict.fromkeys(("query", "key", "value"), width), bias=True)
        out = Linear(weights / "output", width, {"dense": hidden}, bias=True)
        return Attention(self.shared_cache(layer), qkv, out, None, heads.dim**-0.5, bias=bias)

    def load_mlp(self, weights: Weights) -> MLP:
        hidden, width = self.config.hidden_size, self.tp_group.cut_width(self.config.intermediate_size)
        up = Linear(weights / "intermediate", hidden, {"dense": width}, bias=True)
        return MLP(up, Linear(weights / "output", width, {"dense": hidden}, bias=True), self.config.hidden_act)


class Roberta(Bert):
    config_type: ClassVar[type[Config]] = RobertaConfig


class MPNet(Bert):
    config_type = MPNetConfig
    renames: ClassVar[Mapping[str, str]] = {
        **Bert.renames,
        r"\.attn\.q\.": ".self.query.",
        r"\.attn\.k\.": ".self.key.",
        r"\.attn\.v\.": ".self.value.",
        r"\.attn\.o\.": ".output.dense.",
        r"\.attention\.LayerNorm\.": ".attention.output.LayerNorm.",
    }

    def load_bias(self, weights: Weights) -> Tensor | None:
        return load_relative_bias(weights / "encoder", self.config.num_attention_heads, 32, 128, both_ways=True)


class DistilBert(Bert):
    config_type = DistilBertConfig
    renames: ClassVar[Mapping[str, str]] = {
        **Bert.renames,
        r"^transformer\.": "encoder.",
        r"\.q_lin\.": ".self.query.",
        r"\.k_lin\.": ".self.key.",
        r"\.v_lin\.": ".self.value.",
        r"\.out_lin\.": ".output.dense.",
        r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
        r"\.ffn\.lin1\.": ".intermediate.dense.",
        r"\.ffn\.lin2\.": ".output.dense.",
        r"\.output_layer_norm\.": ".output.LayerNorm.",
    }
