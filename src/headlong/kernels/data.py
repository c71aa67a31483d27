"""The tensors that ops share. All hold int32 unless marked.

S slots, L tokens of context, D draft nodes, T token rows, R logit rows. An *index* counts a sequence's tokens from 0.
A *cell* is a place in the cache: page * page_size + offset.
"""

from typing import NamedTuple

from torch import Tensor


class Matrix(NamedTuple):
    """A weight of logical shape [out_features, in_features], in its back end's layout."""

    data: Tensor
    out_features: int
    in_features: int


class KVCache(NamedTuple):
    """Keys and values [layers, pages, heads, page_size, head_dim], with strides chosen by the back end."""

    keys: Tensor
    values: Tensor

    def layer(self, index: int) -> "KVCache":
        return KVCache(self.keys[index], self.values[index])


class Slots(NamedTuple):
    """Decoder state, a row for each running sequence."""

    tokens: Tensor  # [S, L]
    lengths: Tensor  # [S]
    prompt_lengths: Tensor  # [S]
    page_table: Tensor  # [S, L / page_size]
    draft_tokens: Tensor  # [S, D]
    draft_parents: Tensor  # [S, D] an earlier node, or -1 for the last known token


class Settings(NamedTuple):
    """How each slot samples."""

    temperature: Tensor  # [S] float32; 0 is greedy
    top_k: Tensor  # [S] 0 keeps all
    top_p: Tensor  # [S] float32
    noise_key: Tensor  # [S, 2]
    num_logprobs: Tensor  # [S] -1 for none


class Entries(NamedTuple):
    """The sequences of one step (see `types.steps.Entry`). Values past `size` are stale."""

    size: Tensor  # [1]
    slot: Tensor  # [S]
    backlog: Tensor  # [S]
    num_known: Tensor  # [S]
    num_drafts: Tensor  # [S]
    first_row: Tensor  # [S]
    first_logit: Tensor  # [S] the logit row of the last known token, followed by the drafts'; -1 if none samples


class Rows(NamedTuple):
    """A flat batch of tokens. Where a token is, where it is cached and what it sees are separate inputs.

    A row sees the indices below `visible`, and index `visible + j` for each bit j set in `ancestors`.
    Padding rows have -1 for `entry`, `cell` and `logit_row`, and their results mean nothing.
    """

    token: Tensor  # [T]
    position: Tensor  # [T]
    cell: Tensor  # [T]
    entry: Tensor  # [T]
    visible: Tensor  # [T]
    ancestors: Tensor  # [T, D / 32] a draft node's path, itself included; bit j % 32 of word j // 32
    logit_row: Tensor  # [T] -1 if the row needs no logits

    def first(self, count: int) -> "Rows":
        return Rows(*(tensor[:count] for tensor in self))


class Batch(NamedTuple):
    """All that a model needs to know about a step."""

    rows: Rows
    entries: Entries
    page_table: Tensor
    has_chunks: bool  # False promises that each entry has one row
    has_drafts: bool  # False promises that no bit of `ancestors` is set


class Draws(NamedTuple):
    """What each logit row samples for."""

    slot: Tensor  # [R]
    output_index: Tensor  # [R] how many tokens the sequence has generated before this one


class Samples(NamedTuple):
    """What each logit row sampled. Log-probs are of the raw distribution."""

    token: Tensor  # [R] always within the vocabulary
    logprob: Tensor  # [R] float32; NaN if the row holds a NaN or has no finite maximum
    log_sum: Tensor  # [R] float32; log(sum(exp(logits)))
    accepted: Tensor  # [R] 1 if the token was appended to its sequence


class TopLogprobs(NamedTuple):
    """Tokens rank by logit, then by lower id."""

    rank: Tensor  # [R] of the sampled token, from 1
    token: Tensor  # [R, MAX_LOGPROBS]
    logprob: Tensor  # [R, MAX_LOGPROBS] float32


class Moves(NamedTuple):
    """Cells to copy, [groups, moves]. A group's moves run in order and end at the first source of -1."""

    source: Tensor
    target: Tensor
