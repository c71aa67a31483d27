"""Multi-token prediction (MTP): one extra decoder layer, stored in the target's checkpoint."""

from abc import abstractmethod
from typing import NamedTuple

from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.block import Block
from headlong.layers.linear import Embedding, Linear
from headlong.layers.mlp import MLP
from headlong.layers.norm import RMSNorm
from headlong.layers.weights import Weights
from headlong.models.base import UNNORMALIZED, Config, Model
from headlong.models.deepseek_v3 import DeepseekV3, DeepseekV3Config
from headlong.models.learned.base import DraftHead
from headlong.models.mimo_v2_flash import MiMo, MiMoConfig
from headlong.models.qwen3_5 import Qwen35, Qwen35Config


class MTPLayer(NamedTuple):
    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    projection: Linear  # of those two, side by side
    block: Block
    norm: RMSNorm
    embed_tokens: Embedding | None = None  # if it is not the target's


class MTP(DraftHead):
    """The one layer serves every depth of a draft, and the target's LM head reads its output."""

    has_cache = True

    def __init__(self, config: Config, weights: Weights, target: Model) -> None:
        super().__init__(config, weights, target)
        self.layer = self.load_layer(weights, target)
        self.caches = self.layer.block.caches
        self.lm_head = target.lm_head.whole()
        tied = target.lm_head is target.embed_tokens
        self.embed_tokens = self.layer.embed_tokens or (self.lm_head if tied else target.embed_tokens.whole())

    @staticmethod
    @abstractmethod
    def is_stored(weights: Weights, config: Config) -> bool:
        """The config cannot tell: Qwen3-Next's is silent, and fine-tuning drops the tensors but not the setting."""

    @staticmethod
    @abstractmethod
    def load_layer(weights: Weights, target: Model) -> MTPLayer: ...

    def advance(self, carry: Tensor, batch: Batch) -> Tensor:
        return self.layer.norm(*self.run_layer(carry, batch))

    def run_layer(self, carry: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        layer = self.layer
        x = self.join(layer.embedding_norm(self.embed_tokens(batch.rows.token)), layer.hidden_norm(carry))
        return layer.block(layer.projection(x, batch), None, batch)


class DeepseekMTP(MTP):
    """GLM's is the same."""

    config_type = DeepseekV3Config

    @staticmethod
    def is_stored(weights: Weights, config: Config) -> bool:
        return weights.has(f"model.layers.{config.num_hidden_layers}.eh_proj.weight")

    @staticmethod
    def load_layer(weights: Weights, target: Model) -> MTPLayer:
        """It is stored as one more of the model's layers, with copies of the embedding and the head."""
        assert isinstance(target, DeepseekV3)
        layer, hidden = target.config.num_hidden_layers, target.config.hidden_size
        own = weights / "model.layers" / layer
        return MTPLayer(
            target.load_norm(own / "enorm", hidden),
            target.load_norm(own / "hnorm", hidden),
            Linear(own, 2 * hidden, {"eh_proj": hidden}),
            target.load_block(own, layer),
            target.load_norm(own / "shared_head.norm", hidden),
        )


class QwenMTP(MTP):
    config_type = Qwen35Config

    @staticmethod
    def is_stored(weights: Weights, config: Config) -> bool:
        return weights.has("mtp.fc.weight")

    @staticmethod
    def load_layer(weights: Weights, target: Model) -> MTPLayer:
        """It has full attention, so a rejected draft leaves no recurrent state, and an MLP like the first layer's."""
        assert isinstance(target, Qwen35)
        config, hidden, own = target.config, target.config.hidden_size, weights / "mtp"
        block = own / "layers" / 0
        return MTPLayer(
            target.load_norm(own / "pre_fc_norm_embedding", hidden),
            target.load_norm(own / "pre_fc_norm_hidden", hidden),
            Linear(own, 2 * hidden, {"fc": hidden}),
            target.load_block_around(target.load_attention(block / "self_attn", 0), block, 0),
            target.load_norm(own / "norm", hidden),
            target.load_embedding(own / "embed_tokens") if config.mtp_use_dedicated_embeddings else None,
        )


class MiMoMTP(MTP):
    """The first of its three layers. It takes and gives hidden states from before the final norm."""

    config_type = MiMoConfig

    @classmethod
    def aux_layers(cls, config: Config, target: Config) -> tuple[int, ...]:
        return (UNNORMALIZED,)

    @staticmethod
    def is_stored(weights: Weights, config: Config) -> bool:
        return weights.has("model.mtp.layers.0.eh_proj.weight")

    @staticmethod
    def load_layer(weights: Weights, target: Model) -> MTPLayer:
        """It has a sliding layer's attention, and a dense MLP."""
        assert isinstance(target, MiMo)
        config, hidden, own = target.config, target.config.hidden_size, weights / "model.mtp.layers" / 0
        embedding_norm, hidden_norm, before, before_mlp, norm = (
            target.load_norm(own / name, hidden)
            for name in ("enorm", "hnorm", "input_layernorm", "pre_mlp_layernorm", "final_layernorm")
        )
        block = Block(
            (before, target.load_attention_of_kind(own / "self_attn", slides=True)),
            (before_mlp, MLP.load(own / "mlp", hidden, config.intermediate_size, config.hidden_act)),
        )
        return MTPLayer(embedding_norm, hidden_norm, Linear(own, 2 * hidden, {"eh_proj": hidden}), block, norm)

    def advance(self, carry: Tensor, batch: Batch) -> Tensor:
        stream, update = self.run_layer(carry, batch)
        return self.kernels.add(stream, update, stream)

    def logits(self, carry: Tensor, depth: int, out: Tensor) -> None:
        super().logits(self.layer.norm(carry), depth, out)
