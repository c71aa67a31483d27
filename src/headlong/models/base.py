"""What the runner asks of a model family."""

from abc import ABC, abstractmethod
from typing import ClassVar

from msgspec import Struct
from torch import Tensor

from headlong.kernels.data import Batch, KVCache
from headlong.layers.attention import Heads
from headlong.layers.weights import Weights
from headlong.types.options import Count


class Config(Struct, frozen=True, kw_only=True):
    """The settings of config.json that every family has. A family adds its own, typed as narrowly as it runs them."""

    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Count
    max_position_embeddings: Count = 2048
    dtype: str | None = None


class Model(ABC):
    """A forward pass may use only `Kernels` ops and views, so that it can be recorded and replayed."""

    config_type: ClassVar[type[Config]]

    heads: Heads
    unused: tuple[str, ...] = ()  # patterns of tensor names that a checkpoint may hold besides those that are read

    def __init__(self, config: Config, weights: Weights, max_model_len: int) -> None:
        self.config = config
        self.projections = weights.projections
        # A caller's `position_ids` may run past `max_model_len`, as far as a table of modest size allows.
        self.num_positions = max(max_model_len, min(config.max_position_embeddings, 65536))

    @abstractmethod
    def __call__(self, batch: Batch, cache: KVCache) -> Tensor:
        """Final states [rows, hidden]."""

    @abstractmethod
    def logits(self, states: Tensor, out: Tensor) -> None:
        """`out` is float32 [rows, vocab]."""
