"""Gemma 4's block: experts beside the MLP, an input of its own for each token, and a gain on the residual stream.

The per-layer inputs of all blocks lie to the right of the residual stream, and so cross pipeline stages with it.
"""

import torch
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.attention import Attention
from headlong.layers.block import Block, Layer, Normalized
from headlong.layers.experts import Experts
from headlong.layers.linear import Embedding, Linear
from headlong.layers.mlp import ACTIVATIONS, MLP, ActivationName
from headlong.layers.norm import RMSNorm, UnitNorm
from headlong.layers.weights import Weights


class PerLayerEmbeddings:
    """A second table's row for each token, plus a normalized projection of its embedding, over sqrt(2)."""

    def __init__(
        self, weights: Weights, vocab_size: int, hidden: int, layers: int, width: int, eps: float, pad_token: int
    ) -> None:
        self._kernels, self._width, self._pad_token = weights.kernels, width, pad_token
        self._table = Embedding(weights / "embed_tokens_per_layer", vocab_size, layers * width, (width / 2) ** 0.5)
        self._projection = Linear(weights, hidden, {"per_layer_model_projection": layers * width})
        # Dividing the norm's input by sqrt(hidden) is the same as multiplying its epsilon by hidden.
        self._norm = RMSNorm(weights / "per_layer_projection_norm", width, eps * hidden, scale=0.5**0.5)

    def __call__(self, embedded: Tensor, batch: Batch, vocab_size: int) -> Tensor:
        """The embeddings, and to their right the inputs of every layer. A soft prompt's rows look up the pad token."""
        kernels, hidden, projected = self._kernels, embedded.shape[1], self._projection(embedded, batch)
        by_layer = projected.unflatten(1, (-1, self._width))
        normalized = kernels.normalize_heads(by_layer, self._norm.for_batch(batch), None, "identity")
        state = kernels.scratch(len(embedded), hidden + projected.shape[1], kernels.dtype)
        kernels.add(embedded, None, state[:, :hidden])
        tokens = kernels.scratch(len(embedded), 1).view(torch.int32)[:, 0]
        kernels.limit_tokens(batch.rows.token, min(vocab_size, self._table.tokens.size), self._pad_token, tokens)
        kernels.add(normalized, self._table(tokens), state[:, hidden:])
        return state


class PerLayerInput:
    """A narrow gated MLP, which has the layer's own input in place of an up projection."""

    def __init__(
        self, weights: Weights, hidden: int, layer: int, width: int, eps: float, activation: ActivationName
    ) -> None:
        self._kernels, self._activation = weights.kernels, ACTIVATIONS[activation]
        self._columns = slice(hidden + layer * width, hidden + (layer + 1) * width)
        self._gate = Linear(weights, hidden, {"per_layer_input_gate": width})
        self._down = Linear(weights, width, {"per_layer_projection": hidden})
        self.norm = RMSNorm(weights / "post_per_layer_input_norm", hidden, eps)

    def __call__(self, stream: Tensor, state: Tensor, batch: Batch) -> Tensor:
        opened = self._kernels.activate(self._gate(stream, batch), self._activation, gated=False)
        return self._down(self._kernels.gate(opened, state[:, self._columns], "identity"), batch)


class ExpertsBeside:
    """Routed experts that run beside the MLP. The router, the experts and both results each have a norm."""

    def __init__(self, weights: Weights, experts: Experts, hidden: int, eps: float) -> None:
        self.experts, self._router_norm = experts, UnitNorm(weights.kernels, hidden, eps)
        weights.declare(self._router_norm.norm.weight, {"router.scale": (hidden,)}, lambda x: x.float() * hidden**-0.5)
        self.norm, self._after_mlp, self._after_experts = (
            RMSNorm(weights / name, hidden, eps)
            for name in ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
        )

    def __call__(self, mlp: MLP, x: Tensor, stream: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The results of the MLP, whose input is `x`, and of the experts."""
        experts, all_reduce = self.experts, self.experts.tp_group.all_reduce
        routes, own = experts.route(self._router_norm(stream), batch), self.norm(stream, None, batch)
        join = experts.kernels.start(lambda: mlp.partial(x, batch))
        routed = all_reduce(experts.partial(own, routes, batch))
        return self._after_mlp(all_reduce(join()), None, batch), self._after_experts(routed, None, batch)


class GemmaBlock(Block):
    """It leaves no update for the next norm to add, as its gain must apply to the sum."""

    def __init__(
        self,
        weights: Weights,
        eps: float,
        attention: Layer,
        mlp: MLP,
        beside: ExpertsBeside | None = None,
        per_layer: PerLayerInput | None = None,
    ) -> None:
        self._kernels, self._hidden = weights.kernels, mlp.down.weight.out_features
        self._before, after, self._before_mlp, self._after_mlp = (
            RMSNorm(weights / f"{name}_layernorm", self._hidden, eps)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self._attention, self._mlp, self._beside, self._per_layer = Normalized(attention, after), mlp, beside, per_layer
        self._gain = weights.tensor("layer_scalar", 1, dtype=torch.float32)
        self._mlp_gain = torch.ones_like(self._gain) if per_layer else self._gain
        self._copy: Attention | None = None
        routed = [(beside.norm, beside.experts)] if beside else []
        super().__init__((self._before, self._attention), (self._before_mlp, mlp), *routed)

    def also_fill(self, copy: Attention) -> None:
        """From now on the block fills that layer's KV cache too, from its own attention's input, with no adapter."""
        self._copy, self.pairs = copy, (*self.pairs, (self._before, copy))

    def __call__(self, state: Tensor, update: Tensor | None, batch: Batch) -> tuple[Tensor, None]:
        kernels, stream = self._kernels, state[:, : self._hidden]
        x = self._before(stream, update, batch)
        if self._copy:
            plain = batch._replace(adapters=None)
            self._copy.fill_cache(self._copy.qkv_proj(x, plain), plain)
        x = self._before_mlp(stream, self._attention(x, batch), batch)
        dense, routed = self._beside(self._mlp, x, stream, batch) if self._beside else (self._mlp(x, batch), None)
        kernels.add_normalized(stream, dense, routed, self._after_mlp.for_batch(batch), self._mlp_gain)
        if own := self._per_layer:
            kernels.add_normalized(stream, own(stream, state, batch), None, own.norm.for_batch(batch), self._gain)
        return state, None
