"""Speculative decoding with a smaller draft model, which has its own runner and KV cache.

It samples with the target's settings and noise, so the two agree about as often when sampling as when greedy. It
catches up with a sequence only when it is about to draft for it, and so costs nothing while it does not pay.
"""

import math
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from headlong.engine.cache.manager import KVCacheManager
from headlong.engine.costs import StepCosts
from headlong.engine.drafter import DraftBudget, Drafter, DraftQuery, Proposal
from headlong.engine.samples import SampleGroup
from headlong.engine.sequence import Sequence
from headlong.types.sampling import Rules, Sampling
from headlong.types.steps import Entry, PlainRunner, StepPlan, Token

_ALTERNATIVES = 3
_HORIZON = 48  # steps over which catching up must pay for itself
_TRIAL_CALLS = 8  # calls in which it drafts regardless of its estimates, to measure them
_TRIAL_SHARE = 0.005  # of the time that may go to further trials


@dataclass
class _Shadow:
    """The draft model's copy of a sequence, in the slot of the same number."""

    sequence: Sequence
    num_true: int = 0  # how many of its tokens are the target's; the rest are its own drafts


@dataclass
class _Chain:
    query: DraftQuery
    sequence: Sequence
    proposal: Proposal = field(default_factory=Proposal)
    tip: int = -1
    acceptance: float = 1.0


class ModelDrafter(Drafter):
    def __init__(self, runner: PlainRunner, vocab_size: int, *, reuse_prefixes: bool) -> None:
        limits = runner.limits
        # It catches up in one go, so a sliding-window table allocates all its pages beforehand.
        self.cache = KVCacheManager(limits, reuse_prefixes=reuse_prefixes, reach=limits.max_model_len)
        self._runner = runner
        self._vocab_size = vocab_size
        self._costs = StepCosts(limits.balance_rows)
        self._shadows: dict[Sequence, _Shadow] = {}
        self._typical = 0.65  # the running mean of its tokens' acceptance rate
        self._needed = 0.5  # the recent share of queries for which no cheaper drafter had as good a guess
        self._trials = _TRIAL_CALLS
        self._credit = 0.0

    def propose(self, queries: list[DraftQuery], draft_budget: DraftBudget) -> list[Proposal | None]:
        chosen, _ = self._select(queries, draft_budget)
        self._trials = max(0, self._trials - bool(chosen))
        chains = {
            query.sequence: _Chain(query, shadow) for query in chosen if (shadow := self._catch_up(query.sequence))
        }
        growing = list(chains.values())
        while growing:
            tokens = self._run([chain.sequence for chain in growing])
            growing = [
                chain for chain, token in zip(growing, tokens, strict=True) if self._grow(chain, token, draft_budget)
            ]
            if growing and self._profit([chain.acceptance for chain in growing], draft_budget) <= 0:
                break
        return [chains[query.sequence].proposal if query.sequence in chains else None for query in queries]

    def forecast(self, queries: list[DraftQuery], draft_budget: DraftBudget) -> list[Proposal | None]:
        chosen, gain = self._select(queries, draft_budget)
        return [Proposal(bonus=gain / len(chosen)) if query in chosen else None for query in queries]

    def release(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self.cache.detach(shadow.sequence)

    def _select(self, queries: list[DraftQuery], draft_budget: DraftBudget) -> tuple[list[DraftQuery], float]:
        """Returns the queries that are worth drafting for, and the tokens that a step should gain net of its cost."""
        chosen = [query for query in queries if query.rival < self._typical or draft_budget.token_seconds == math.inf]
        self._needed += 0.1 * (len(chosen) / len(queries) - self._needed)
        if not chosen or draft_budget.token_seconds == math.inf:
            return chosen, 0.0
        if self._trials and self._needed > 0.8:  # a trial is not worth it where cheaper drafters mostly do well
            return chosen, len(chosen) * self._typical
        if not self._costs.known:
            return [], 0.0
        profit = self._profit([1 - query.rival / self._typical for query in chosen], draft_budget)
        behind = sum(self._backlog(query.sequence) for query in chosen)
        catching_up = (self._costs(behind) - self._costs(len(chosen))) / draft_budget.token_seconds
        if self._needed * profit * min(_HORIZON, max(query.sequence.room for query in chosen) / 2) > catching_up:
            return chosen, profit
        self._credit += _TRIAL_SHARE * len(queries)
        if self._credit > catching_up + _TRIAL_CALLS * self._costs(len(chosen)) / draft_budget.token_seconds:
            self._credit, self._trials = 0.0, _TRIAL_CALLS
        return [], 0.0

    def _profit(self, acceptance: list[float], draft_budget: DraftBudget) -> float:
        """The net gain, in tokens, of one more draft step for chains whose tips have these acceptance rates."""
        gain = sum(max(own * self._typical - draft_budget.min_acceptance, 0) for own in acceptance)
        return gain - self._costs(len(acceptance)) / draft_budget.token_seconds

    def _backlog(self, target: Sequence) -> int:
        shadow = self._shadows.get(target)
        if shadow is None:
            return len(target.tokens) + (target.request.source.length if target.request.source else 0)
        return max(1, len(target.tokens) - shadow.sequence.num_computed)

    def _catch_up(self, target: Sequence) -> Sequence | None:
        """Returns the shadow with the target's tokens, unless it lacks the pages for them."""
        if (shadow := self._shadows.get(target)) is None:
            own = self._start(target)
            if self.cache.cost(own, hit := self.cache.look_up(own)) > self.cache.pool.num_available:
                return None
            self.cache.attach(own, hit)
            self._shadows[target] = _Shadow(own, len(own.tokens))
            return own
        own, start = shadow.sequence, shadow.num_true
        while start < min(len(own.tokens), len(target.tokens) - 1) and own.tokens[start] == target.tokens[start]:
            start += 1
        start = min(start, len(target.tokens) - 1)
        own.tokens[start:] = self._known(target.tokens[start:])
        own.rewrite_from = start if own.rewrite_from is None else min(start, own.rewrite_from)
        own.num_computed, shadow.num_true = min(own.num_computed, start), len(own.tokens)
        own.backlog = len(own.tokens) - own.num_computed
        self.cache.publish(own)
        return own if self.cache.grow(own, len(own.tokens)) else None

    def _start(self, target: Sequence) -> Sequence:
        """The draft model runs without the target's adapter, soft prompt, grammar and logits processors."""
        wanted = target.request.sampling
        sampling = Sampling(
            rules=wanted.rules and self._own_rules(wanted.rules),
            top_k=wanted.top_k if wanted.top_k < self._vocab_size else 0,
            **{name: getattr(wanted, name) for name in ("temperature", "top_p", "min_p", "typical_p", "seed")},
            logprobs=min(_ALTERNATIVES, self._vocab_size),
        )
        if source := target.request.source:
            source = replace(source, tokens=self._known(source.tokens), embeddings=None)
        request = replace(
            target.request,
            sampling=sampling,
            adapter=None,
            inputs=None,
            marks={},
            source=source,
            returns_encoder_output=False,
        )
        own = Sequence(SampleGroup(request, target.stop_checker), target.index, target.stop_checker)
        own.tokens, own.slot, own.is_short = self._known(target.tokens), target.slot, target.is_short
        return own

    def _own_rules(self, rules: Rules) -> Rules:
        """The two vocabularies may differ in their padding."""
        bias, size = {id: value for id, value in rules.bias.items() if id < self._vocab_size}, 4 * self._vocab_size
        dense_bias = rules.dense_bias and rules.dense_bias[:size].ljust(size, b"\0")
        return replace(rules, edited=False, masked=False, exposed=False, bias=bias, dense_bias=dense_bias)

    def _known(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _run(self, sequences: list[Sequence]) -> list[Token]:
        """Computes each one's backlog, in as many steps as that takes, and samples its next token."""
        sampled: dict[Sequence, Token] = {}
        while len(sampled) < len(sequences):
            began = time.monotonic()
            plan, entered = self._plan([own for own in sequences if own not in sampled])
            self._runner.forward(plan)
            result = self._runner.sample()()
            rows = sum(entry.count for entry in plan.entries) + sum(each.source.length for each in plan.encodings)
            self._costs.observe(rows, time.monotonic() - began)
            for source, _ in plan.page_copies:
                self.cache.pool.release(source)
            sampled |= {own: tokens[0] for own, tokens in zip(entered, result.tokens, strict=True) if tokens}
        for own in sequences:
            self.cache.sources.publish(own)
            own.tokens.append(sampled[own].id)
            own.backlog = 1
        return [sampled[own] for own in sequences]

    def _plan(self, sequences: list[Sequence]) -> tuple[StepPlan, list[Sequence]]:
        """Plans a step for as many sequences as fit. A source that is too long for any step runs alone."""
        plan, budget = StepPlan(), self._runner.limits.max_num_batched_tokens
        entered: list[Sequence] = []
        for own in sequences:
            if own.num_to_encode < budget or not entered:
                count = min(own.backlog, max(1, budget - own.num_to_encode))
                budget -= own.num_to_encode + count
                plan.entries.append(Entry(own.update_slot(plan, self.cache.page_size), own.backlog, count))
                own.backlog, own.num_computed = own.backlog - count, own.num_computed + count
                entered.append(own)
        return plan, entered

    def _grow(self, chain: _Chain, token: Token, draft_budget: DraftBudget) -> bool:
        """Adds a token to a chain, with its runners-up as leaves. Returns whether the chain may go on."""
        if not math.isfinite(token.logprob):
            return False
        query, proposal, parent = chain.query, chain.proposal, chain.tip
        chance = 0.3 + 0.69 * math.exp(token.logprob)
        chain.tip = proposal.add(token.id, parent, chance)
        for id, logprob in token.top:
            if id != token.id:
                proposal.add(id, parent, 0.29 * math.exp(logprob) ** 0.5)  # below any chain token's: calibrated apart
        self._typical += 0.05 * (query.acceptance(chance) - self._typical)
        chain.acceptance *= query.acceptance(chance)
        own = chain.sequence
        has_room = len(own.tokens) - len(query.sequence.tokens) < query.max_nodes
        return (
            has_room
            and chain.acceptance * self._typical >= draft_budget.min_acceptance
            and self.cache.grow(own, len(own.tokens))
        )
