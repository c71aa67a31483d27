"""A learned drafter's ops: following a step, expanding draft trees and selecting their nodes."""

from typing import NamedTuple

import torch
from torch import Tensor

from headlong.kernels.data import BRANCHES, LEAST_LOGPROB, MOST_LOGPROB, ExpansionState, Rows, Slots
from headlong.kernels.ops import Ops, op


class _Child(NamedTuple):
    score: float
    level: int  # of the row that ranked it
    origin: int
    token: int
    logprob: float


class ExpansionOps(Ops):
    @op
    def follow(self, slots: Slots, rows: Rows, accepted: Tensor, vocab_size: int, tokens: Tensor, ends: Tensor) -> None:
        """After a commit, fills `tokens` with the one that follows each row; it is stale after a rejected node.

        `ends` gets a row's slot if the row's token is now that slot's second to last, and otherwise -1.
        """
        slot = rows.slot.clamp(min=0)
        following = slots.tokens[slot, (rows.place + 1).clamp(max=slots.tokens.shape[1] - 1)]
        tokens[: len(slot)] = following.where(following < vocab_size, 0)
        on_path = (rows.cell < rows.visible) | (accepted[rows.logit_row.clamp(min=0)] == 1)
        ends[: len(slot)] = rows.slot.where(on_path & (rows.place == slots.lengths[slot] - 2), -1)

    @op
    def branch(
        self, tree_state: ExpansionState, slots: Slots, page_table: Tensor, rows: Rows, level: int, width: int
    ) -> None:
        """Fills `rows` with each member's `width` best children of the level before. `rows.slot` numbers members."""
        rows.slot.fill_(-1)
        rows.entry.fill_(-1)
        for member, slot in enumerate(tree_state.members[: tree_state.size].tolist()):
            cached = max(int(slots.lengths[slot]) - 1, 1)
            pages, spare = -(-cached // self.page_size), tree_state.spare_pages[member]
            tree_state.page_table[member, : pages + len(spare)] = torch.cat([page_table[slot, :pages], spare])
            for place, child in enumerate(_best(_children(tree_state, member, level - 1, width))[:width]):
                row, parent = member * width + place, child.origin // BRANCHES
                tree_state.score[level, row], tree_state.origin[level, row] = child.score, child.origin
                tree_state.source[row], tree_state.owner[row] = (member * width if level > 1 else member) + parent, slot
                rows.token[row] = child.token
                rows.slot[row] = member
                rows.entry[row] = member
                rows.visible[row] = cached
                rows.cell[row] = pages * self.page_size + (level - 1) * width + place
                rows.place[row] = cached - 1 + level
                rows.position[row] = min(
                    cached - 1 + level + int(slots.position_shifts[slot]), tree_state.num_positions - 1
                )
                rows.ancestors[row] = 0
                for above in range(level, 0, -1):
                    bit = pages * self.page_size - cached + (above - 1) * width + place
                    rows.ancestors[row, bit // 32] |= torch.tensor(1 << bit % 32).int()
                    place = int(tree_state.origin[above, member * width + place]) // BRANCHES

    @op
    def anchor(self, tree_state: ExpansionState, slots: Slots, rows: Rows, width: int, vocab_size: int) -> None:
        """Fills `width` rows for each member, with the token and position of its last token, which is not yet cached.

        They see the tokens before that one, in the member's own slot. `rows.ancestors` is left as it is.
        """
        rows.slot.fill_(-1)
        rows.entry.fill_(-1)
        for member, slot in enumerate(tree_state.members[: tree_state.size].tolist()):
            own, cached = slice(member * width, (member + 1) * width), max(int(slots.lengths[slot]) - 1, 1)
            rows.slot[own], rows.entry[own], rows.visible[own] = slot, member, cached
            rows.cell[own] = rows.place[own] = cached - 1
            rows.token[own] = token if (token := int(slots.tokens[slot, cached])) < vocab_size else 0
            rows.position[own] = min(cached + int(slots.position_shifts[slot]), tree_state.num_positions - 1)

    @op
    def select_nodes(self, tree_state: ExpansionState, slots: Slots, logprobs: Tensor, depth: int, width: int) -> None:
        """Writes each member's best nodes of all levels as its slot's draft, best first, so any prefix is a tree.

        `logprobs` [S, D] gets the nodes' log-probs, by member.
        """
        for member, slot in enumerate(tree_state.members[: tree_state.size].tolist()):
            nodes = _best([child for level in range(depth) for child in _children(tree_state, member, level, width)])
            numbers = {(node.level, node.origin): number for number, node in enumerate(nodes)}
            for number, node in enumerate(nodes[: logprobs.shape[1]]):
                origin = int(tree_state.origin[node.level, member * width + node.origin // BRANCHES])
                slots.draft_parents[slot, number] = numbers[node.level - 1, origin] if node.level else -1
                slots.draft_tokens[slot, number], logprobs[member, number] = node.token, node.logprob

    @op
    def gather_rows(self, x: Tensor, sources: Tensor, out: Tensor) -> None:
        """out[i] = x[sources[i]]"""
        out[: len(sources)] = x[sources]


def _children(tree_state: ExpansionState, member: int, level: int, width: int) -> list[_Child]:
    parents, children = width if level else 1, []
    for parent in range(parents):
        row = member * parents + parent
        own = level * len(tree_state.source) + row
        for rank in range(BRANCHES):
            logprob = tree_state.logprob[own, rank].nan_to_num(LEAST_LOGPROB).clamp(LEAST_LOGPROB, MOST_LOGPROB)
            token = tree_state.vocabulary[tree_state.token[own, rank].clamp(0, len(tree_state.vocabulary) - 1)]
            score = logprob + (tree_state.score[level, row] if level else 0)
            children.append(_Child(float(score), level, parent * BRANCHES + rank, int(token), float(logprob)))
    return children


def _best(children: list[_Child]) -> list[_Child]:
    return sorted(children, key=lambda child: -child.score)
