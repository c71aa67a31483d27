"""The base classes of a model family and its config: the interface that the model runner uses."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct, field
from msgspec.structs import fields
from torch import Tensor

from headlong.kernels.data import Batch, CacheSpec, StateSpec
from headlong.layers.attention import Heads
from headlong.layers.block import Block
from headlong.layers.dense import Dense
from headlong.layers.linear import Embedding
from headlong.layers.norm import RMSNorm
from headlong.layers.rotary import Context
from headlong.layers.rotary import Lengths as Lengths
from headlong.layers.weights import Weights
from headlong.models.vision.base import VisionTower
from headlong.types.adapters import TableTargets
from headlong.types.limits import FullCache
from headlong.types.messages import EncoderInfo, FallbackInfo
from headlong.types.options import Count
from headlong.types.pooling import Pooler, PoolingMode
from headlong.types.quantization import Quantization

FINAL = -1  # in `aux_layers`: the final hidden states, from which logits are computed
UNNORMALIZED = -2  # and the last layer's output, before the final norm
_OUTER = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")  # of a multimodal config
# Renames that part the text model and the vision tower of a multimodal checkpoint, as transformers 4 and 5 save it.
# Early releases of 5 repeated the prefix when they saved a fine-tuned Qwen3.5.
LANGUAGE_MODEL = {
    r"^(model\.)?(language_model\.)+(model\.)?(?!lm_head)": "model.",
    r"^language_model\.lm_head": "lm_head",
    r"^model\.(?=(visual|vision_tower|multi_modal_projector|embed_vision)\.)": "",
    r"^vision_tower\.vision_model\.": "vision_tower.",
}
# For a checkpoint that was saved without its LM head, as embedders are.
BACKBONE = {r"^(?=(embed_tokens|layers|norm)\.)": "model."}


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """The text model's settings, from a config.json that may be a multimodal model's."""
    if isinstance(text := raw.get("text_config"), dict):
        return text | {key: value for key in _OUTER if (value := raw.get(key)) is not None}
    return raw


def respell(raw: dict[str, Any], **names: str) -> dict[str, Any]:
    """Gives settings under other spellings to the fields that `names` maps them to. They outrank the fields' own."""
    return raw | {name: raw[other] for other, name in names.items() if other in raw}


class Config(Struct, frozen=True, kw_only=True):
    """The settings of config.json that every family has. A family adds its own, typed as narrowly as it runs them.

    Defaults are transformers' own, since a saved config may leave those out.
    """

    overflows_float16: ClassVar[bool] = False
    is_traced: ClassVar[bool] = False  # from transformers' code, by the fallback

    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Count
    max_position_embeddings: Count = 2048
    tie_word_embeddings: bool = False
    dtype: str | None = None
    quantization_config: Quantization | None = None
    is_causal: Literal[True] = True
    per_layer_config: None = None
    pooler: Pooler | None = field(default=None, name="(pooler)")  # set by the loader, and not by config.json

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Rewrites a config.json's legacy or family-specific keys to the names of the fields."""
        return raw | {"dtype": raw.get("dtype") or raw.get("torch_dtype")}

    @classmethod
    def default(cls, name: str) -> Any:
        return next(each.default for each in fields(cls) if each.name == name)

    def check_by_layer(self, *names: str) -> None:
        """For settings that are lists, if they are given."""
        for name in names:
            if (entries := getattr(self, name)) is not None and len(entries) != self.num_hidden_layers:
                raise ValueError(f"{name} must have an entry for each of num_hidden_layers")

    @property
    def context(self) -> Context:
        """For learned position embeddings."""
        positions = self.max_position_embeddings
        return Context(positions, positions, embeddable=positions)

    @property
    def heads(self) -> Heads:
        raise NotImplementedError

    @property
    def head_counts(self) -> list[tuple[int, int]]:
        """For each kind of layer, the heads that shards divide, and the fewer (KV) heads that those share."""
        return [self.heads[:2]]

    @property
    def last_cut(self) -> int:
        """The last layer at which a pipeline stage may begin."""
        return self.num_hidden_layers - 1

    def stage_layers(self, stage: int, stages: int) -> range:
        count = self.num_hidden_layers
        starts = [min(count * number // stages, self.last_cut - (stages - 1 - number)) for number in range(stages)]
        return range(*[*starts, count][stage : stage + 2])

    @property
    def has_experts(self) -> bool:
        return False

    @property
    def is_bidirectional(self) -> bool:
        """Whether a token also sees those after it. Such a model can only pool."""
        return False

    @property
    def window_radius(self) -> int:
        """How far to each side the sliding layers of a bidirectional model see."""
        return 0

    @property
    def padding_position(self) -> int | None:
        """For RoBERTa, the id of its padding token. That token has this position, and the others count on from it."""
        return None

    @property
    def classifier_mode(self) -> PoolingMode:
        return "cls" if self.is_bidirectional else "lasttoken"

    @property
    def takes_whole_texts(self) -> bool:
        """Whether it pools in a way that allows neither chunks nor prefix cache hits."""
        return self.pooler is not None and (self.is_bidirectional or self.pooler.modes != ("lasttoken",))

    @property
    def encoder(self) -> EncoderInfo | None:
        return None

    def source_length(self, max_model_len: int) -> int:
        """The maximum length of the encoder's output, in rows."""
        return 0

    @property
    def unused(self) -> list[str]:
        """Patterns of tensor names that a checkpoint may hold besides those that are read."""
        return []


class Model(ABC):
    """A stack of blocks. Its constructor only declares the weights, which the loader then fills.

    A forward pass may use only `Kernels` ops and views, so that it can be replayed.
    """

    config_type: ClassVar[type[Config]]
    renames: ClassVar[Mapping[str, str]] = {}  # regex to replacement, for tensor names in other layouts
    interleaves_experts: ClassVar[bool] = False  # its fused experts are [experts, in, out], gates and ups in turn

    layers: list[Block]
    norm: RMSNorm
    embed_tokens: Embedding
    lm_head: Embedding
    pooling_head: Sequence[Dense] = ()  # a pooling model has this in place of `lm_head`
    tower: VisionTower | None = None
    fallback: FallbackInfo | None = None
    logits_bias: Tensor | None = None
    logit_cap = 0.0  # if set, the soft cap to apply to the output of `logits`
    wide_stream = False  # its residual stream is float32
    extra_width = 0  # of inputs for later layers, which lie to the right of the stream up to the last
    aux_layers: tuple[int, ...] = ()  # the layers whose inputs are a drafter's auxiliary hidden states

    def __init__(self, config: Config, weights: Weights, lengths: Lengths) -> None:
        self.config, self.lengths, self.parameters = config, lengths, weights.parameters
        self.kernels, self.projections, self.norms = weights.kernels, weights.projections, weights.norms
        self.experts = weights.experts
        self.tp_group, (stage, stages) = weights.tp_group, weights.stage
        self.own_layers = config.stage_layers(stage, stages)
        self._running: Sequence[int] = self.own_layers
        self.is_first, self.is_last = stage == 0, stage == stages - 1
        self._shared_caches: dict[bool, CacheSpec] = {}

    @abstractmethod
    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Returns the residual stream, and an update (such as position embeddings) still to be added to it."""

    def __call__(
        self, batch: Batch, received: Tensor | None = None, aux_states: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Runs this pipeline stage's layers, on `received` from the previous stage if any. `norm` is not applied.

        `aux_states` is filled with the auxiliary hidden states: the input of each of `aux_layers`, side by side.
        """
        stream, update = self.embed(batch) if received is None else (received, None)
        for layer in self._running:
            self.capture_aux(layer, stream, update, aux_states)
            stream, update = self.layers[layer](stream, update, batch)
            if layer < len(batch.additions):
                update = self.kernels.add(batch.additions[layer], update, batch.additions[layer])
        return stream[:, : -self.extra_width] if self.extra_width and self.is_last else stream, update

    @property
    def mrope_table(self) -> Tensor:
        """For a model with multimodal RoPE, the rotations that all its layers use."""
        raise NotImplementedError

    def caches(self, layers: Iterable[int]) -> list[CacheSpec]:
        """The KV caches that these layers write or read, each once."""
        return list(dict.fromkeys(cache for layer in layers for cache in self.layers[layer].caches))

    def states(self, layers: Iterable[int]) -> list[StateSpec]:
        return [state for layer in layers for state in self.layers[layer].states]

    @contextlib.contextmanager
    def one_layer_of_each_kind(self) -> Iterator[None]:
        """For warm-up: a forward pass runs one layer of each kind, which usually needs the same kernels as all."""
        by_caches = {repr((self.layers[i].caches, self.layers[i].states)): i for i in self.own_layers}
        self._running = sorted({self.own_layers[0], *by_caches.values()})
        try:
            yield
        finally:
            self._running = self.own_layers

    def capture_aux(self, layer: int, stream: Tensor, update: Tensor | None, aux_states: Tensor | None) -> None:
        width = self.config.hidden_size
        for own, out in zip(
            self.aux_layers, () if aux_states is None else aux_states.split(width, dim=1), strict=False
        ):
            if own == layer:
                self.kernels.add(stream[:, :width], update, out)

    def measure_caches(self) -> None:  # noqa: B027
        """Called before layers are asked for their `cache_bounds`, for a model whose weights do not imply them."""

    def logits(self, states: Tensor, out: Tensor) -> None:
        """`out` is float32 [rows, vocab]."""
        self.lm_head.logits(states, out, self.logits_bias)

    @property
    def tables(self) -> TableTargets | None:
        if self.config.pooler:
            return None
        name = self.embed_tokens.name
        return TableTargets(
            modules={"embedding": name, "head": "lm_head"},
            stored={"embedding": name, "head": self.lm_head.name},
            input_module=name,
            tied=self.config.tie_word_embeddings,
        )

    def place(self, weights: Weights, layer: int) -> Weights:
        """Marks `weights` as held only by the pipeline stage that owns `layer`."""
        return dataclasses.replace(weights, held=layer % self.config.num_hidden_layers in self.own_layers)

    def shared_cache(self, layer: int) -> CacheSpec:
        """For a bidirectional model. Its keys and values are spent within a layer, so a stage's layers take turns."""
        own = self.config.heads.cache(self.tp_group, FullCache())
        return self._shared_caches.setdefault(layer in self.own_layers, own)

    def load_classifier(self, weights: Weights, num_labels: int) -> list[Dense]:
        """The head of transformers' class for sequence classification."""
        return [Dense(weights / "score", self.config.hidden_size, num_labels, bias=False)]

    def load_head(self, weights: Weights, embedding: Embedding, name: str) -> Embedding:
        """The LM head. As in transformers, a distinct `lm_head.weight` overrides tying to the embedding `name`."""
        if self.config.pooler:  # which has no use for one
            return embedding
        if self.config.tie_word_embeddings and weights.tie("lm_head.weight", f"{name}.weight"):
            if embedding.held or not self.is_last:
                return embedding
        else:
            name = "lm_head"
        return Embedding(self.place(weights / name, -1), self.config.vocab_size, self.config.hidden_size)
