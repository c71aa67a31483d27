"""Drafts from a learned drafter, which lives in the runner. This side decides how far it is worth growing them."""

import math
import time
from collections.abc import Callable

from headlong.engine.costs import StepCosts
from headlong.engine.drafter import Drafter, Market, Proposal, Wish
from headlong.engine.sequence import Sequence
from headlong.types.steps import GrownTree, Growth, Limits

_TRIAL_PERIOD = 32  # calls, of which one grows a level more than seems to pay, to keep its beliefs true


class LearnedDrafter(Drafter):
    def __init__(self, grow: Callable[[Growth], list[GrownTree]], limits: Limits) -> None:
        self._grow, self._limits = grow, limits
        self._costs = StepCosts(limits.balance_rows)  # of one level
        self._typical = 0.5  # the odds that a level of a tree holds the right token, if the one above does
        self._num_calls = 0

    def propose(self, wishes: list[Wish], market: Market) -> list[Proposal | None]:
        at_any_price = market.token_seconds == math.inf
        chosen = [wish for wish in wishes if wish.sequence.has_sampled and (at_any_price or wish.rival < 0.75)]
        if not chosen:
            return [None] * len(wishes)
        slots, nodes = [wish.sequence.slot or 0 for wish in chosen], max(wish.max_nodes for wish in chosen)
        if at_any_price:
            growth = Growth.of(slots, nodes, self._limits)
        else:
            growth = Growth.of(slots, min(nodes, max(1, self._limits.balance_rows // len(chosen))), self._limits)
            if not (depth := min(growth.depth, self._useful_depth(growth, market))):
                return [None] * len(wishes)
            growth = Growth(slots, depth, growth.width)
        began = time.monotonic()
        trees = self._grow(growth)
        self._costs.observe(len(slots) * growth.width, (time.monotonic() - began) / growth.depth)
        proposals = {wish.sequence: self._propose(wish, tree, market) for wish, tree in zip(chosen, trees, strict=True)}
        return [proposals.get(wish.sequence) for wish in wishes]

    def forecast(self, wishes: list[Wish], market: Market) -> list[Proposal | None]:
        """Where the device drafts for itself, this drafter is no reason to wait."""
        gain = 0.0 if self._limits.resident_drafts else self._typical
        return [Proposal(bonus=gain) if gain else None for _ in wishes]

    def release(self, sequence: Sequence) -> None:
        pass

    def _useful_depth(self, growth: Growth, market: Market) -> int:
        self._num_calls += 1
        if not self._costs.known:
            return growth.depth
        price = self._costs(len(growth.slots) * growth.width) / market.token_seconds / len(growth.slots)
        depth = sum(self._typical**level - market.least_odds > price for level in range(1, growth.depth + 1))
        return depth + (self._num_calls % _TRIAL_PERIOD == 0)

    def _propose(self, wish: Wish, tree: GrownTree, market: Market) -> Proposal:
        proposal = Proposal(tree.tokens[: wish.max_nodes], tree.parents[: wish.max_nodes])
        proposal.chances = [math.exp(logprob) for logprob in tree.logprobs[: wish.max_nodes]]
        firsts = [
            wish.odds(chance) for chance, parent in zip(proposal.chances, proposal.parents, strict=True) if parent < 0
        ]
        self._typical += 0.03 * (min(sum(odds for odds in firsts if odds > market.least_odds), 0.95) - self._typical)
        return proposal
