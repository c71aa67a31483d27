"""The tensors that ops share. All hold int32 unless marked.

S slots, L tokens of context, D draft nodes, T token rows, R logit rows, V tokens in the vocabulary.
An *index* counts a sequence's tokens from 0. Its *cell* is its KV cache entry, found through the slot's page table.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor

from headlong.kernels.weights import Matrix
from headlong.types.limits import CacheKind
from headlong.types.steps import MAX_EXPANSION_WIDTH

PANEL = 16  # the packing width: an adapter's ranks and outputs, and a tile's rows, come in groups of this many
GPU_PAGE = 64  # tokens; on a CPU a page is a PANEL
MAX_SCORE = 1e30
BRANCHES = MAX_EXPANSION_WIDTH  # the candidate children of each row in a draft expansion
# A draft node's log-prob is clamped to this range, so that it scores below its parent, even in a row of NaN.
LEAST_LOGPROB, MOST_LOGPROB = -30.0, -1e-4

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
GateActivation: TypeAlias = Literal["identity", "sigmoid", "silu", "softplus"]


def whole_panels(size: int) -> int:
    return -(-size // PANEL) * PANEL


class Norm(NamedTuple):
    """x / sqrt(mean(x^2) + eps) * weight + bias, all in float32. If `centered`, x first loses its mean."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool = False
    adapted: Tensor | None = None  # [A, width] float32: an adapter's own weight, and then its bias if there is one
    adapter_slots: Tensor | None = None  # [T] each row's index in `adapted`, or -1 for the model's own norm


class Router(NamedTuple):
    """MoE routing: scores by softmax or sigmoid, then the top k within the best groups. Ties go to lower ids."""

    weight: Matrix  # [experts, hidden]
    bias: Tensor | None  # [experts] float32, added to the scores only for choosing
    top_k: int
    sigmoid: bool = False
    normalize: bool = False  # the chosen scores, to a sum of 1
    scale: float = 1.0
    num_groups: int = 1
    kept_groups: int = 1
    group_best: int = 1  # a group ranks by the sum of its best 1 or 2
    eps: float = 1e-20  # added to the sum by which it normalizes
    logit_bias: Tensor | None = None  # [experts] float32
    soft_cap: float = 0.0  # if set, of the logits, after their bias
    expert_scales: Tensor | None = None  # [experts] float32; like `scale`, they multiply the weights last
    target: int = 0  # its number among the adapters' targets


class Routes(NamedTuple):
    """Each row's experts, best first."""

    expert: Tensor  # [T, top_k] -1 for padding rows
    weight: Tensor  # [T, top_k] float32


class ClampedSwiGLU(NamedTuple):
    """gate * sigmoid(alpha * gate) * (up + 1), with the gate at most `limit`, and `up` within `limit` of 0."""

    alpha: float
    limit: float


class ExpertMLPs(NamedTuple):
    """The routed experts, in two stacks. They are gated if `gate_up` is twice as wide as the input of `down`."""

    gate_up: Matrix
    down: Matrix
    activation: Activation = "silu"
    clamped: ClampedSwiGLU | None = None  # replaces `activation`
    gate_up_bias: Tensor | None = None  # [experts, outputs] float32
    down_bias: Tensor | None = None

    @property
    def gated(self) -> bool:
        return self.gate_up.out_features == 2 * self.down.in_features


class ValueRule(NamedTuple):
    """How a head's value is made, on its way into the KV cache."""

    from_key: bool = False  # it has no projection, and starts as the key does before any norm or rotation
    eps: float | None = None  # if set, that of an RMSNorm without a weight
    scale: float = 1.0  # multiplies it last


class CacheShape(NamedTuple):
    """The shape of a layer's KV cache entry. MLA has one head, whose key is the rotary part and value the latent."""

    heads: int
    key_dim: int
    value_dim: int

    @property
    def size(self) -> int:
        return self.heads * (self.key_dim + self.value_dim)


@dataclass(frozen=True, eq=False)
class CacheSpec:
    """A layer's declaration of its KV cache on this shard. Layers that hold the same object share their pages."""

    kind: CacheKind
    shape: CacheShape


class LayerCache(NamedTuple):
    """One layer's view of the KV cache, and the page table that locates each sequence in it."""

    keys: Tensor
    values: Tensor
    page_table: Tensor  # [S, L / page_size] the block table; stale behind the window
    window: int = 0  # if set, a sliding window: a row sees only this many tokens up to its own place
    lengths: Tensor | None = None  # [S] for cross-attention: a row sees this many cells, whatever its position
    # An FP8 cache stores keys and values divided by these, which are equal for MLA. Other caches have 1.
    scales: tuple[float, float] = (1.0, 1.0)


class KVCache(NamedTuple):
    """Keys and values [layers, pages, heads, page_size, dim], with strides chosen by the back end."""

    keys: Tensor
    values: Tensor

    def layer(self, index: int, page_table: Tensor, window: int = 0) -> LayerCache:
        return LayerCache(self.keys[index], self.values[index], page_table, window)


@dataclass(frozen=True, eq=False)
class StateSpec:
    """A recurrent layer's declaration of what it keeps on this shard, in float32 values."""

    size: int
    entry_size: int  # of one token's entry in its log

    @classmethod
    def of_convolution(cls, taps: int, width: int) -> "StateSpec":
        return cls((taps - 1) * width, width)

    @classmethod
    def of_linear_attention(cls, shape: CacheShape, key_heads: int, num_decays: int) -> "StateSpec":
        heads, key_dim, value_dim = shape
        size = heads * key_dim * whole_panels(value_dim)
        return cls(size, key_heads * key_dim + num_decays + heads * value_dim)


class Folds(NamedTuple):
    """How many tokens each slot's recurrent state holds: [S]. The tokens since then are in its log."""

    start: Tensor  # before the slot's latest step
    stop: Tensor  # after it
    limit: Tensor  # the most that may be folded, as later ones may be taken back
    lag: Tensor  # how many of those may stay in the log, so that the state is not written in every step
    armed: Tensor  # the count at which a copy of the state is wanted as a checkpoint, or 0
    checkpoint: Tensor  # the same, if the latest step makes that copy


class LayerState(NamedTuple):
    """One recurrent layer's part of each sequence's pages, which lie end to end: every state, and then the log.

    The log has an entry for each token from `folds.stop` on, by its cell. Offsets are multiples of PANEL.
    """

    pool: Tensor  # [pages, a multiple of PANEL] float32
    page_table: Tensor  # [S, any]
    checkpoint_table: Tensor  # [S, any] laid out alike, without a log
    offset: int  # of its state
    log_offset: int  # of its part of the first log entry
    entry_size: int  # of all layers
    folds: Folds
    previous: Tensor  # [T] the row of the token before each row's own, or -1 if that is not in the step


class Recurrence(NamedTuple):
    """The float32 parameters of linear attention. A step size is softplus(step + step_bias), within its limits."""

    rates: Tensor  # [heads]
    step_bias: Tensor  # as wide as the steps
    skip: Tensor | None = None  # [heads] how much of the value is added to the output
    step_limits: tuple[float, float] = (0.0, math.inf)


class Slots(NamedTuple):
    """The persistent batch: a row for each running sequence."""

    tokens: Tensor  # [S, L]
    lengths: Tensor  # [S]
    prompt_lengths: Tensor  # [S]
    position_shifts: Tensor  # [S] a token's position minus its index, unless the host gives its position
    draft_tokens: Tensor  # [S, D]
    draft_parents: Tensor  # [S, D] an earlier node, or -1 for the last known token


class SlotSettings(NamedTuple):
    """How each slot samples."""

    ruled: Tensor  # [S] 1 if it samples from `Scores.values`, and its `SlotRules` are valid
    filtered: Tensor  # [S] 1 if it samples within `Scores.band`
    exposed: Tensor  # [S] 1 if it returns processed log-probs rather than raw ones; it must then be ruled
    temperature: Tensor  # [S] float32; 0 is greedy
    top_k: Tensor  # [S] 0 keeps all
    top_p: Tensor  # [S] float32
    min_p: Tensor  # [S] float32
    typical_p: Tensor  # [S] float32
    noise_key: Tensor  # [S, 2]
    num_logprobs: Tensor  # [S] -1 for none
    num_candidates: Tensor  # [S]


class SlotRules(NamedTuple):
    """Each slot's `types.sampling.Rules`. They hold no state, and are computed from a row's history."""

    edited: Tensor  # [S] 1 if the host has put the row's logits in `Scores.values`
    masked: Tensor  # [S] 1 if the host has filled the row's `Scores.mask`
    biased: Tensor  # [S]
    bias: Tensor  # [S, V] float32
    beam_temperature: Tensor  # [S] float32
    repetition_penalty: Tensor  # [S] float32
    presence_penalty: Tensor  # [S] float32
    frequency_penalty: Tensor  # [S] float32
    relative_frequency: Tensor  # [S]
    ngram_size: Tensor  # [S]
    word_tokens: Tensor  # [S, MAX_WORD_TOKENS] the banned words, end to end
    word_starts: Tensor  # [S, MAX_WORD_TOKENS + 1]
    num_words: Tensor  # [S]
    num_openers: Tensor  # [S] the first words, which are banned only at the output index `opening`
    opening: Tensor  # [S]
    num_stop_tokens: Tensor  # [S] the next, which are banned only before `min_tokens`
    min_tokens: Tensor  # [S]
    top_p_decay: Tensor  # [S] float32
    top_p_min: Tensor  # [S] float32
    top_p_reset_id: Tensor  # [S]
    forced: Tensor  # [S, 2 * MAX_FORCED] pairs of an output index, or -1, and its token
    timestamps: Tensor  # [S, 3] as `types.sampling.Timestamps`; zeros for none


class Entries(NamedTuple):
    """The sequences of one step (see `types.steps.Entry`). Values past `size` are stale."""

    size: Tensor  # [1]
    slot: Tensor  # [S]
    backlog: Tensor  # [S]
    num_known: Tensor  # [S]
    num_drafts: Tensor  # [S]
    first_row: Tensor  # [S]
    first_logit: Tensor  # [S] the logit row of the last known token, followed by the drafts'; -1 if none samples
    first_scored: Tensor  # [S] the logit row of the first known token, if every one has its own; otherwise -1


class Rows(NamedTuple):
    """A flat batch of tokens. Where a token is, where it is cached and what it sees are separate inputs.

    A row sees the indices below `visible`, and index `visible + j` for each bit j set in `ancestors`. In an entry of
    several rows, `visible` may reach beyond a row's own cell, up to the entry's end, and never falls from row to row.
    Padding rows have -1 for `slot`, `entry` and `logit_row`, and their results mean nothing.
    """

    token: Tensor  # [T]
    position: Tensor  # [T]
    cell: Tensor  # [T] the index at which it is cached
    place: Tensor  # [T] the same, but for a draft node the index that it would have if accepted
    slot: Tensor  # [T]
    entry: Tensor  # [T]
    visible: Tensor  # [T]
    ancestors: Tensor  # [T, D / 32] a draft node's path, itself included; bit j % 32 of word j // 32
    logit_row: Tensor  # [T] -1 if the row needs no logits

    def first(self, count: int) -> "Rows":
        return Rows(*(tensor[:count] for tensor in self))


class ExpertAdapters(NamedTuple):
    """The A adapters' changes to the routed experts, of which each MoE layer has two stacks: `gate_up`, then `down`.

    For each stack, an adapter's `table` has the low and high halves of an address, and a rank (0, or a multiple of
    PANEL). At that address lie, in the experts' back end's activation type, and with `out` padded to whole panels:

        A [experts, in, rank]    B [experts, rank, out]
    """

    table: Tensor  # [A, 3 * stacks] on the experts' device
    stacks: Sequence[Mapping[int, Tensor]]  # by adapter, the memory at those addresses
    slots: Tensor  # [T] each row's adapter, or -1
    max_rank: int
    first_stack: int = 0  # the layer's


class Adapters(NamedTuple):
    """The A LoRA adapters on the device, and a step's rows in U tiles that each use one of them.

    For each target, an adapter's `table` has an offset into its `weights`, a rank (0, or a multiple of PANEL), and
    whether it is scaled (DoRA). At that offset lie, with `out` padded to whole panels:

        A [rank / PANEL, in, PANEL]    B [out / PANEL, rank, PANEL]    and if scaled, gain [out] and shift [out]
    """

    weights: Tensor  # [A, capacity] of the activations' type
    table: Tensor  # [A, 3 * targets]
    num_tiles: Tensor  # [1]
    tile_adapter: Tensor  # [U]
    tile_rows: Tensor  # [U, PANEL] ending at the first -1
    max_rank: int
    norms: Tensor | None = None  # [A, any] float32: the `Norm.adapted` of all norms, side by side
    norm_slots: Tensor | None = None  # [T] each row's adapter slot, as `Norm.adapter_slots`
    embedded: Tensor | None = None  # [T] a row's own number if `Batch.embeddings` has its embedding; otherwise -1
    experts: ExpertAdapters | None = None  # None if no adapter in the step changes a router or a routed expert


class Batch(NamedTuple):
    """All that a model needs to know about a step."""

    rows: Rows
    entries: Entries
    caches: Mapping[CacheSpec, LayerCache]
    has_chunks: bool  # a hint: False means that each entry has one row
    has_drafts: bool  # a hint: False means that no bit of `ancestors` is set
    embeddings: Tensor | None = None  # [T, hidden], for the rows whose tokens lie beyond the vocabulary
    adapters: Adapters | None = None
    has_singles: bool = True  # a hint: False means that each entry has several rows
    states: Mapping[StateSpec, LayerState] = {}
    token_types: Tensor | None = None  # [T] for BERT: 1 in the second text of a pair
    # The rest are for images, and `visible_in_windows` also for bidirectional models.
    rotations: Tensor | None = (
        None  # [T, n] each row's own, in place of a layer's table; a row's position is its number
    )
    visible_in_windows: Tensor | None = None  # [T] in place of `rows.visible`, for layers with a sliding window
    additions: Sequence[Tensor] = ()  # each [T, hidden], for the residual stream after one of the first layers


class Draws(NamedTuple):
    """What each logit row samples for. Its *history* is its slot's tokens, and then its path.

    Rows past `size` are stale.
    """

    size: Tensor  # [1]
    slot: Tensor  # [R]
    output_index: Tensor  # [R] how many tokens the sequence has generated before this one
    given: Tensor  # [R] the next token, if that is known and is only to be scored; otherwise -1
    path: Tensor  # [R, D] the draft tokens from the root down to this row's own


class Scores(NamedTuple):
    """The intermediate results between a row's logits and its sampled token."""

    values: Tensor  # [R, V] float32; -inf or at most MAX_SCORE
    mask: Tensor  # [R, V / 32] bit t % 32 of word t // 32 allows token t
    top_p: Tensor  # [R] float32, after its decay
    band: Tensor  # [R, 3] float32: a score passes the filters if it is >= [0], and no further from [1] than [2]


class Samples(NamedTuple):
    """What each logit row sampled. Log-probs are of the logits."""

    token: Tensor  # [R] always within the vocabulary
    logprob: Tensor  # [R] float32; NaN if the row holds a NaN or has no finite maximum; +inf if all are banned
    log_sum: Tensor  # [R] float32; log(sum(exp(logits)))
    accepted: Tensor  # [R] 1 if the token was appended to its sequence


class TopLogprobs(NamedTuple):
    """Tokens rank by logit, then by lower id."""

    rank: Tensor  # [R] of the sampled token, from 1
    token: Tensor  # [R, MAX_LOGPROBS]
    logprob: Tensor  # [R, MAX_LOGPROBS] float32


class Candidates(NamedTuple):
    """A beam's best tokens by score, then by lower id. Where they run out, the score is -inf."""

    token: Tensor  # [R, MAX_CANDIDATES]
    score: Tensor  # [R, MAX_CANDIDATES] float32
    logprob: Tensor  # [R, MAX_CANDIDATES] float32
    rank: Tensor  # [R, MAX_CANDIDATES] only if the slot asks for log-probs


class ExpansionState(NamedTuple):
    """Draft trees in expansion. Each *member* (sequence) has its last token at level 0, and `width` rows at the rest.

    A row's *children* are its BRANCHES likeliest tokens. A child's *origin* is its rank, plus BRANCHES times its row's
    index among the member's, and its *score* is its path's log-prob. Ties go to the lower level, then the lower origin.
    """

    size: Tensor  # [1]
    members: Tensor  # [S] their slots
    token: Tensor  # [levels * N, MAX_LOGPROBS] each row's ranking, as `TopLogprobs`
    logprob: Tensor
    score: Tensor  # [levels, N] float32, of the child that each row runs
    origin: Tensor  # [levels, N] likewise
    source: Tensor  # [N] for each row of the latest level, its parent's row in the level before
    owner: Tensor  # [N] the slot of each row's member
    vocabulary: Tensor  # the token that each of the drafter's logits stands for
    page_table: Tensor  # by member: its slot's pages, and then its spare ones, which cache its nodes
    spare_pages: Tensor  # [S, any]
    num_positions: int


class Moves(NamedTuple):
    """KV cache entries to copy within each sequence, by index: [S, D]. They run in order, up to a source of -1."""

    source: Tensor
    target: Tensor


class PageCopies(NamedTuple):
    """KV cache pages to copy. No page is both a source and a target."""

    size: Tensor  # [1]
    source: Tensor
    target: Tensor
