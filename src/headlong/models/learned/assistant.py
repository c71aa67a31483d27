"""Gemma 4's assistant: a few Gemma layers with no KV cache of their own, which read the target's."""

from typing import Any, ClassVar

from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.linear import Linear
from headlong.layers.weights import Weights
from headlong.models.base import Config, Model
from headlong.models.gemma4 import Gemma4, Gemma4Config
from headlong.models.learned.base import DraftHead
from headlong.types.errors import ModelError


class AssistantConfig(Gemma4Config, frozen=True, kw_only=True):
    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        own = super().normalize(raw)
        return own | {"num_kv_shared_layers": own.get("num_hidden_layers")}

    def check_writers(self) -> None:
        """They are the target's."""


class Assistant(DraftHead):
    """Its carry is a state of the target's width, and then its own last hidden state."""

    config_type = AssistantConfig
    # The centroids only narrow down the tokens whose logits are computed. All are computed here.
    unused: ClassVar[list[str]] = ["masked_embedding.*"]
    reads_target_cache = True

    def __init__(self, config: AssistantConfig, weights: Weights, target: Model) -> None:
        super().__init__(config, weights, target)
        assert isinstance(target, Gemma4)
        self.model = Gemma4(config, weights, target.lengths, target.writers)
        self.embed_tokens, self.lm_head = target.embed_tokens.whole(), self.model.lm_head
        self.pre_projection = Linear(weights, 2 * self.hidden_size, {"pre_projection": config.hidden_size})
        self.post_projection = Linear(weights, config.hidden_size, {"post_projection": self.hidden_size})
        self.carry_width = self.hidden_size + config.hidden_size

    @classmethod
    def aux_layers(cls, config: AssistantConfig, target: Config) -> tuple[int, ...]:
        if not isinstance(target, Gemma4Config):
            raise ModelError("a Gemma 4 assistant drafts only for Gemma 4, whose KV cache it reads")
        for layer in range(config.num_hidden_layers):
            writer = target.writers.get(config.slides(layer))
            if writer is None or config.heads_of(layer)[1:] != target.heads_of(writer)[1:]:
                raise ModelError(f"its layer {layer} reads KV heads that the model does not have")
        return super().aux_layers(config, target)

    @classmethod
    def prepare(cls, target: Model) -> None:
        assert isinstance(target, Gemma4)
        target.unshard_writers()

    def observe(self, aux_states: Tensor, batch: Batch) -> Tensor:
        return aux_states

    def advance(self, carry: Tensor, batch: Batch) -> Tensor:
        x = self.pre_projection(self.join(self.embed_tokens(batch.rows.token), carry[:, : self.hidden_size]), batch)
        own = self.model.norm(*self.model(batch, x))
        return self.join(self.post_projection(own, batch), own)

    def logits(self, carry: Tensor, depth: int, out: Tensor) -> None:
        self.lm_head.logits(carry[:, self.hidden_size :], out)
