"""The ops around a forward pass: building its batch, sampling from its logits, and committing the tokens."""

import math

import torch
from torch import Tensor

from headlong.kernels.data import Draws, Entries, KVCache, Moves, Rows, Samples, Settings, Slots, TopLogprobs
from headlong.kernels.interface import Kernels

_WORD = 0xFFFFFFFF


class ReferenceDecodingOps(Kernels):
    def gather(self, slots: Slots, entries: Entries, rows: Rows, draws: Draws) -> None:
        for tensor in (rows.token, rows.position, rows.visible, rows.ancestors):
            tensor.zero_()
        for tensor in (rows.cell, rows.entry, rows.logit_row):
            tensor.fill_(-1)
        for entry in range(int(entries.size)):
            slot, backlog, num_known, num_drafts, first_row, first_logit = (int(x[entry]) for x in entries[1:])
            length = int(slots.lengths[slot])
            for offset in range(num_known + num_drafts):
                row, index, node = first_row + offset, length - backlog + offset, offset - num_known
                path = _path_to(node, slots.draft_parents[slot])
                rows.entry[row] = entry
                rows.cell[row] = self._cell(slots, slot, index)
                rows.token[row] = slots.draft_tokens[slot, node] if path else slots.tokens[slot, index]
                rows.visible[row] = length if path else index + 1
                rows.position[row] = position = length - 1 + len(path) if path else index
                for ancestor in path:
                    rows.ancestors[row, ancestor // 32] |= torch.tensor(1 << ancestor % 32).int()
                if first_logit >= 0 and node >= -1:
                    rows.logit_row[row] = logit_row = first_logit + 1 + node
                    draws.slot[logit_row] = slot
                    draws.output_index[logit_row] = position + 1 - slots.prompt_lengths[slot]

    def scatter_rows(self, x: Tensor, targets: Tensor, out: Tensor) -> None:
        out[targets[targets >= 0]] = x[targets >= 0]

    def sample(self, logits: Tensor, draws: Draws, settings: Settings, out: Samples, *, filtered: bool) -> None:
        for row, raw in enumerate(logits):
            slot = draws.slot[row]
            if not raw.max().isfinite():
                out.token[row], out.logprob[row], out.log_sum[row] = 0, math.nan, math.nan
                continue
            scores = raw.double()
            if temperature := float(settings.temperature[slot]):
                scores = apply_filters(scores / temperature, int(settings.top_k[slot]), float(settings.top_p[slot]))
                scores += gumbel_noise(settings.noise_key[slot], int(draws.output_index[row]), len(raw))
            out.token[row] = token = scores.argmax()
            out.log_sum[row] = raw.logsumexp(0)
            out.logprob[row] = raw[token] - out.log_sum[row]

    def top_logprobs(
        self, logits: Tensor, draws: Draws, settings: Settings, samples: Samples, out: TopLogprobs
    ) -> None:
        for row, raw in enumerate(logits):
            if (count := int(settings.num_logprobs[draws.slot[row]])) >= 0:
                order = raw.argsort(descending=True, stable=True)
                out.rank[row] = (order == samples.token[row]).nonzero()[0, 0] + 1
                out.token[row, :count] = order[:count]
                out.logprob[row, :count] = raw[order[:count]] - samples.log_sum[row]

    def commit(self, slots: Slots, entries: Entries, samples: Samples, moves: Moves) -> None:
        for entry in range(int(entries.size)):
            slot, _, _, num_drafts, _, first_logit = (int(x[entry]) for x in entries[1:])
            moves.source[entry] = -1
            if first_logit < 0:
                continue
            samples.accepted[first_logit : first_logit + 1 + num_drafts] = 0
            length = int(slots.lengths[slot])
            node = -1
            for depth in range(num_drafts + 1):
                samples.accepted[first_logit + 1 + node] = 1
                slots.tokens[slot, length + depth] = token = samples.token[first_logit + 1 + node]
                slots.lengths[slot] += 1
                is_next = (slots.draft_parents[slot] == node) & (slots.draft_tokens[slot] == token)
                if not is_next[:num_drafts].any():
                    break
                node = int(is_next.nonzero()[0])
                moves.source[entry, depth] = self._cell(slots, slot, length + node)
                moves.target[entry, depth] = self._cell(slots, slot, length + depth)

    def move_cells(self, cache: KVCache, moves: Moves, num_groups: Tensor) -> None:
        size = self.page_size
        for group in range(int(num_groups)):
            for source, target in zip(moves.source[group].tolist(), moves.target[group].tolist(), strict=True):
                if source < 0:
                    break
                for x in cache:
                    x[:, target // size, :, target % size] = x[:, source // size, :, source % size].clone()

    def _cell(self, slots: Slots, slot: int, index: int) -> int:
        return int(slots.page_table[slot, index // self.page_size]) * self.page_size + index % self.page_size


def apply_filters(scores: Tensor, top_k: int, top_p: float) -> Tensor:
    """Each filter is a threshold on the score, so ties stand or fall together and no back end has to sort."""
    if top_k:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -math.inf)
    if top_p < 1:
        ordered = scores.sort(descending=True).values
        mass_before = ordered.softmax(0).cumsum(0)[:-1]
        scores = scores.masked_fill(scores < ordered[(mass_before < top_p).sum()], -math.inf)
    return scores


def gumbel_noise(key: Tensor, output_index: int, vocab_size: int) -> Tensor:
    """A pure function of (key, output index, token id), so there is no generator state to lose or to replay."""
    inner, outer = _scramble(_scramble(torch.tensor(output_index)) ^ (key.long() & _WORD))
    bits = _scramble(_scramble(torch.arange(vocab_size) ^ inner) ^ outer)
    uniform = ((bits >> 1).double() + 0.5) / 2**31
    # Winners have a small `uniform`, which is where float32 is finest: the rarest tokens keep their true odds.
    return -(-torch.log1p(-uniform)).log()


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer: a bijection in which each input bit flips about half of the output's."""
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def _path_to(node: int, parents: Tensor) -> list[int]:
    path = []
    while node >= 0:
        path.append(node)
        node = int(parents[node])
    return path
