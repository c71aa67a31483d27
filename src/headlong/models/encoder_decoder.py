"""The base of encoder-decoder families, with cross-attention.

The encoder uses the usual paged attention: its layers all borrow the first cross-attention cache, until its output is
ready to fill them all. Every pipeline stage runs the whole encoder, for its own decoder layers.
"""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from headlong.kernels.data import Batch, CacheSpec
from headlong.layers.attention import CrossAttention
from headlong.layers.block import Block
from headlong.layers.linear import Embedding, Linear
from headlong.layers.norm import RMSNorm
from headlong.layers.weights import Weights
from headlong.models.base import Config, Lengths, Model
from headlong.types.adapters import TableTargets
from headlong.types.errors import ModelError
from headlong.types.limits import CrossCache, FullCache
from headlong.types.messages import EncoderInfo


class EncoderDecoderConfig(Config, frozen=True, kw_only=True):
    """The inherited fields describe the decoder."""

    tie_word_embeddings: bool = True

    @property
    def encoder(self) -> EncoderInfo:
        return EncoderInfo(None)

    def source_length(self, max_model_len: int) -> int:
        return max_model_len


class EncoderDecoder(Model):
    config: EncoderDecoderConfig
    encoder_layers: list[Block]
    encoder_norm: RMSNorm
    _shared_names: Sequence[str] = ()  # set if the encoder and decoder share an embedding

    def __init__(self, config: EncoderDecoderConfig, weights: Weights, lengths: Lengths) -> None:
        super().__init__(config, weights, lengths)
        self._cross_caches = [config.heads.cache(self.tp_group, CrossCache()) for _ in range(config.num_hidden_layers)]
        self.cross_attentions: list[CrossAttention] = []
        self.input_width = config.hidden_size  # of `embeddings` in the encoder's batch

    @abstractmethod
    def embed_source(self, batch: Batch) -> tuple[Tensor, Tensor | None]: ...

    def patches(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """For a speech model: turns features into the `embeddings` of the encoder's batch."""
        raise NotImplementedError

    def encode(self, batch: Batch) -> Tensor:
        """Runs the encoder, fills the cross-attention KV caches, and returns the encoder's output."""
        stream, update = self.embed_source(batch)
        for block in self.encoder_layers:
            stream, update = block(stream, update, batch)
        states = self.encoder_norm(stream, update, batch)
        for attention in self.cross_attentions[self.own_layers.start : self.own_layers.stop]:
            attention.fill_cache(states, batch)
        return states

    @property
    def tables(self) -> TableTargets | None:
        tables = super().tables
        if not tables or not self._shared_names:
            return tables
        shared, encoder, decoder = self._shared_names
        modules, stored = {**tables.modules}, {**tables.stored}
        modules["source_embedding"], modules["embedding"] = encoder, decoder
        stored["source_embedding"] = self.embed_tokens.name
        return replace(tables, modules=modules, stored=stored, input_module=shared)

    def self_attention_cache(self, *, decodes: bool) -> CacheSpec:
        if decodes:
            return self.config.heads.cache(self.tp_group, FullCache())
        return self._cross_caches[self.own_layers.start]

    def add_cross_attention(self, q_proj: Linear, kv_proj: Linear, o_proj: Linear, scale: float) -> CrossAttention:
        """Creates the next decoder layer's cross-attention."""
        cache = self._cross_caches[len(self.cross_attentions)]
        self.cross_attentions.append(CrossAttention(cache, q_proj, kv_proj, o_proj, scale))
        return self.cross_attentions[-1]

    def load_shared(self, weights: Weights, names: list[str], scale: float = 1.0) -> tuple[Embedding, str]:
        """The embedding that the encoder and decoder share, and its name in the checkpoint.

        `names` are those of the shared module, the encoder's and the decoder's.
        """
        self._shared_names = names
        name = next((name for name in names if weights.has(f"{name}.weight")), names[0])
        for other in names:
            if other != name and not weights.tie(f"{other}.weight", f"{name}.weight"):
                raise ModelError(f"{other}.weight differs from {name}.weight; separate tables are not supported")
        return Embedding(weights / name, self.config.vocab_size, self.config.hidden_size, scale), name
