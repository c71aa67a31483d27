"""The ops between the slots and a step: building its rows, and committing its tokens."""

import torch
from torch import Tensor

from headlong.kernels.data import Draws, Entries, KVCache, Moves, PageCopies, Rows, Samples, Slots
from headlong.kernels.ops import Ops, op


class SlotOps(Ops):
    @op
    def gather(self, slots: Slots, entries: Entries, positions: Tensor, rows: Rows, draws: Draws) -> None:
        """Fills `rows` and `draws` for a step from the slots. `positions` [T] overrides, except where it is -1."""
        for tensor in (rows.token, rows.position, rows.cell, rows.place, rows.visible, rows.ancestors):
            tensor.zero_()
        for tensor in (rows.slot, rows.entry, rows.logit_row):
            tensor.fill_(-1)
        for entry in range(int(entries.size)):
            slot, backlog, num_known, num_drafts, first_row, first_logit, first_scored = (
                int(x[entry]) for x in entries[1:]
            )
            length = int(slots.lengths[slot])
            for offset in range(num_known + num_drafts):
                row, index, node = first_row + offset, length - backlog + offset, offset - num_known
                path = _path_to(node, slots.draft_parents[slot])
                rows.slot[row], rows.entry[row], rows.cell[row] = slot, entry, index
                rows.token[row] = slots.draft_tokens[slot, node] if path else slots.tokens[slot, index]
                rows.visible[row] = length if path else index + 1
                rows.place[row] = place = length - 1 + len(path) if path else index
                rows.position[row] = positions[row] if positions[row] >= 0 else place + slots.position_shifts[slot]
                for ancestor in path:
                    rows.ancestors[row, ancestor // 32] |= torch.tensor(1 << ancestor % 32).int()
                samples = index >= length - 1
                if samples or first_scored >= 0:
                    rows.logit_row[row] = logit_row = first_logit + 1 + node if samples else first_scored + offset
                    draws.slot[logit_row] = slot
                    draws.output_index[logit_row] = place + 1 - slots.prompt_lengths[slot]
                    draws.given[logit_row] = -1 if samples else slots.tokens[slot, index + 1]
                    draws.path[logit_row, : len(path)] = slots.draft_tokens[slot, path[::-1]]

    @op
    def scatter_rows(self, x: Tensor, targets: Tensor, out: Tensor) -> None:
        """out[targets[i]] = x[i], except where the target is -1."""
        out[targets[targets >= 0]] = x[targets >= 0]

    @op
    def limit_tokens(self, tokens: Tensor, limit: int, stand_in: int, out: Tensor) -> None:
        """Copies the tokens, with `stand_in` for those from `limit` on."""
        out.copy_(tokens.where(tokens < limit, stand_in))

    @op
    def commit(self, slots: Slots, entries: Entries, samples: Samples, moves: Moves) -> None:
        """Appends each entry's sampled token to its slot, and accepts draft nodes while they match what was sampled.

        Sets `samples.accepted`, and fills `moves` [S, D] with the copies that make the accepted cells contiguous.
        """
        for entry in range(int(entries.size)):
            slot, num_drafts, first_logit = (
                int(x[entry]) for x in (entries.slot, entries.num_drafts, entries.first_logit)
            )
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
                moves.source[entry, depth] = length + node
                moves.target[entry, depth] = length + depth

    @op
    def move_cells(self, cache: KVCache, page_table: Tensor, entries: Entries, moves: Moves) -> None:
        """Compacts the KV cache after a commit, by running each entry's moves on every layer."""
        size = self.page_size
        for entry in range(int(entries.size)):
            pages = page_table[entries.slot[entry]]
            for source, target in zip(moves.source[entry].tolist(), moves.target[entry].tolist(), strict=True):
                if source < 0:
                    break
                for x in cache:
                    x[:, pages[target // size], :, target % size] = x[
                        :, pages[source // size], :, source % size
                    ].clone()

    @op
    def copy_pages(self, pool: Tensor, copies: PageCopies) -> None:
        """Copies whole rows of the KV cache's pool, which is uint8 [pages, a multiple of 16 bytes]."""
        pool[copies.target[: int(copies.size)]] = pool[copies.source[: int(copies.size)]]


def _path_to(node: int, parents: Tensor) -> list[int]:
    path = []
    while node >= 0:
        path.append(node)
        node = int(parents[node])
    return path
