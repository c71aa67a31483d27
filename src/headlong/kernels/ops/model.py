"""The ops of a forward pass, besides attention."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.data import (
    PANEL,
    Activation,
    Adapters,
    ExpertAdapters,
    ExpertMLPs,
    GateActivation,
    Norm,
    Router,
    Routes,
    Rows,
    whole_panels,
)
from headlong.kernels.ops import Ops, op
from headlong.kernels.weights import Matrix

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
_GATES: dict[GateActivation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": F.sigmoid,
    "silu": F.silu,
    "softplus": F.softplus,
}


def apply_norm(x: Tensor, norm: Norm) -> Tensor:
    x = x.float() - x.float().mean(-1, keepdim=True) if norm.centered else x.float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    own, width = norm.weight if norm.bias is None else torch.cat([norm.weight, norm.bias]), x.shape[-1]
    if norm.adapted is not None and norm.adapter_slots is not None:
        slots = norm.adapter_slots[: len(x)].view(-1, *[1] * (x.ndim - 2))
        own = torch.where(slots[..., None] >= 0, norm.adapted[slots], own)
    return x * own if norm.bias is None else x * own[..., :width] + own[..., width:]


class ModelOps(Ops):
    @op
    def embed(
        self,
        tokens: Tensor,
        table: Matrix,
        others: Tensor | None = None,
        scale: float = 1.0,
        part: tuple[int, int] | None = None,
    ) -> Tensor:
        """The table's row for each token, scaled. Token i, if it lies beyond the table, gets `others[i]`.

        If the table is a `part` (first token, size of the vocabulary), the other parts' tokens get zeros, and only the
        first part takes from `others`.
        """
        first, vocab = part or (0, table.out_features)
        inside = (tokens >= first) & (tokens < first + table.out_features)
        out = torch.where(inside[:, None], table.data[(tokens - first) * inside] * scale, 0)
        return out if others is None or first else torch.where((tokens >= vocab)[:, None], others, out)

    @op
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias. `out` is float32, and takes the result without rounding it to the activations' type."""
        result = F.linear(x.float(), weight.data.float(), None if bias is None else bias.float())
        return result.to(self.dtype) if out is None else out.copy_(result)

    @op
    def adapt(self, x: Tensor, out: Tensor, adapters: Adapters, first_target: int, widths: tuple[int, ...]) -> None:
        """LoRA: adds x @ A.T @ B.T to the rows of `out` that have an adapter; then, for DoRA, out * gain + shift.

        `out` holds consecutive targets side by side, with these widths. If `x` is by head, each has a head to itself.
        """
        for tile in range(int(adapters.num_tiles)):
            adapter, rows = adapters.tile_adapter[tile], adapters.tile_rows[tile]
            rows = rows[rows >= 0]
            for target, part in enumerate(out.split(list(widths), dim=1), start=first_target):
                offset, rank, scaled = adapters.table[adapter].view(-1, 3)[target].tolist()
                if not rank:
                    continue
                width, padded = part.shape[1], whole_panels(part.shape[1])
                own = x[rows] if x.ndim == 2 else x[rows, target - first_target]
                sizes = [rank * own.shape[1], padded * rank, 2 * padded * scaled]
                a, b, scaling = adapters.weights[adapter, offset : offset + sum(sizes)].float().split(sizes)
                a, b = (w.view(-1, depth, PANEL).mT.flatten(0, 1) for w, depth in ((a, own.shape[1]), (b, rank)))
                result = part[rows] + own.float() @ a.T @ b[:width].T
                if scaled:
                    gain, shift = scaling.view(2, padded)[:, :width]
                    result += result * gain + shift
                part[rows] = result.to(self.dtype)

    @op
    def linear_heads(self, x: Tensor, stack: Matrix) -> Tensor:
        """Multiplies each head of `x` by its own matrix. The results lie side by side."""
        return torch.einsum("thi,hoi->tho", x.float(), stack.data.float()).flatten(1).to(self.dtype)

    @op
    def normalize(self, stream: Tensor, update: Tensor | None, norm: Norm, out: Tensor | None = None) -> Tensor:
        """Adds `update` to the residual stream in place, and returns the stream normalized. `out` may be `stream`."""
        if update is not None:
            stream += update
        return apply_norm(stream, norm).to(self.dtype) if out is None else out.copy_(apply_norm(stream, norm))

    @op
    def add_normalized(self, stream: Tensor, update: Tensor, other: Tensor | None, norm: Norm, gain: Tensor) -> None:
        """stream = (stream + norm(update + other)) * gain, for an RMSNorm and a float32 `gain` [1].

        `update` may be overwritten.
        """
        stream.copy_((stream + apply_norm(update if other is None else update.float() + other, norm)) * gain)

    @op
    def activate(self, x: Tensor, activation: Activation, *, gated: bool) -> Tensor:
        """If `gated`, activates the first half of each row and multiplies it by the second."""
        gate, up = x.float().chunk(2, dim=-1) if gated else (x.float(), 1)
        return (_ACTIVATIONS[activation](gate) * up).to(self.dtype)

    @op
    def gate(self, x: Tensor, gates: Tensor, activation: GateActivation) -> Tensor:
        """x * activation(gates). If a row has fewer gates than values, each serves an equal run of them."""
        opened = _GATES[activation](gates.float()).repeat_interleave(x.shape[1] // gates.shape[1], dim=1)
        return (x.float() * opened).to(self.dtype)

    @op
    def normalize_heads(self, x: Tensor, norm: Norm, gates: Tensor | None, activation: GateActivation) -> Tensor:
        """RMSNorm on each head of `x`, times any activated `gates` [rows, heads * width].

        The norm has no bias. Its weight serves every head, or is as wide as all of them.
        """
        x = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + norm.eps)
        ones = torch.ones(len(x), len(norm.weight))
        x = (x.view(len(x), -1, len(norm.weight)) * apply_norm(ones, norm._replace(eps=0))[:, None]).flatten(1)
        return (x if gates is None else x * _GATES[activation](gates.float())).to(self.dtype)

    @op
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap), for float32."""
        x.div_(cap).tanh_().mul_(cap)

    @op
    def add(self, x: Tensor, y: Tensor | None, out: Tensor) -> Tensor:
        """Fills `out` with x + y, or with x alone, and returns it. It may be one of them."""
        return out.copy_(x if y is None else x + y)

    @op
    def route(self, logits: Tensor, router: Router, rows: Rows) -> Routes:
        """MoE routing: chooses each row's experts, from its float32 product with the router's weight.

        A row of NaN gets valid expert ids, and weights of NaN.
        """
        if router.logit_bias is not None:
            logits = logits + router.logit_bias
        if router.soft_cap:
            logits = (logits / router.soft_cap).tanh() * router.soft_cap
        scores = logits.sigmoid() if router.sigmoid else logits.softmax(-1)
        merits = (scores if router.bias is None else scores + router.bias).unflatten(1, (router.num_groups, -1))
        ranked = merits.topk(router.group_best).values.sum(-1).argsort(descending=True, stable=True)
        merits = merits.masked_fill(ranked.argsort()[..., None] >= router.kept_groups, -torch.inf).flatten(1)
        experts = merits.argsort(descending=True, stable=True)[:, : router.top_k]
        weights = scores.gather(1, experts)
        if router.normalize:
            weights /= weights.sum(-1, keepdim=True) + router.eps
        if router.expert_scales is not None:
            weights *= router.expert_scales[experts]
        return Routes(experts.int().where(rows.slot[:, None] >= 0, -1), weights * router.scale)

    @op
    def run_experts(
        self, x: Tensor, routes: Routes, mlps: ExpertMLPs, adapters: ExpertAdapters | None = None
    ) -> Tensor:
        """Runs each row through each of its experts: [rows, top_k * hidden]. Its adapter changes both products."""
        count = len(mlps.down.data)

        def project(inputs: Tensor, stack: int, expert: int, rows: Tensor) -> Tensor:
            matrix, bias = (mlps.down, mlps.down_bias) if stack else (mlps.gate_up, mlps.gate_up_bias)
            result = F.linear(inputs.float(), matrix.data[expert].float(), None if bias is None else bias[expert])
            if adapters is None:
                return result
            for slot, stacks in enumerate(adapters.stacks):
                if rank := int(adapters.table[slot, 3 * (index := adapters.first_stack + stack) + 2]):
                    a, b = stacks[index].float().tensor_split([count * matrix.in_features * rank])
                    a, b, own = a.view(count, -1, rank), b.view(count, rank, -1), adapters.slots[rows] == slot
                    result[own] += inputs[own].float() @ a[expert] @ b[expert, :, : matrix.out_features]
            return result

        out = x.new_zeros(*routes.expert.shape, mlps.down.out_features)
        for expert in range(count):
            row, choice = (routes.expert == expert).nonzero(as_tuple=True)
            inner = project(x[row], 0, expert, row)
            if mlps.clamped:
                (alpha, limit), (gate, up) = mlps.clamped, inner.chunk(2, dim=-1)
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
                inner = (gate * F.sigmoid(alpha * gate) * (up + 1)).to(self.dtype)
            else:
                inner = self.activate(inner, mlps.activation, gated=mlps.gated)
            out[row, choice] = project(inner, 1, expert, row).to(self.dtype)
        return out.flatten(1)

    @op
    def mix_experts(self, outputs: Tensor, routes: Routes, shared: Tensor | None) -> Tensor:
        """Sums the weighted outputs in routing order, and then adds `shared`."""
        mixed: Tensor = (outputs.unflatten(1, (routes.weight.shape[1], -1)) * routes.weight[..., None]).sum(1)
        return (mixed if shared is None else mixed + shared).to(self.dtype)
