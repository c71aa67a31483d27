"""Speculative decoding with a smaller draft model, which runs under its own instance of the engine's scheduler.

It samples with the target's settings and noise, so the two agree about as often when sampling as when greedy. It
catches up with a sequence only when it is about to draft for it, and so costs nothing while it does not pay.
"""

import math
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from headlong.engine.cache.manager import KVCacheManager
from headlong.engine.queues import RequestQueues
from headlong.engine.scheduler import Scheduler
from headlong.engine.sequence import Group, Sequence, SequenceQueues
from headlong.engine.speculation import Speculation
from headlong.engine.stop_checker import Ending
from headlong.engine.token_budget import Chunking
from headlong.speculation.costs import StepCosts
from headlong.speculation.drafter import DraftBudget, Drafter, DraftQuery, Proposal
from headlong.types.messages import EngineRequest
from headlong.types.sampling import Rules, Sampling
from headlong.types.steps import PlainRunner, Token

_ALTERNATIVES = 3
_HORIZON = 48  # steps over which catching up must pay for itself
_TRIAL_CALLS = 8  # calls in which it drafts regardless of its estimates, to measure them
_TRIAL_SHARE = 0.005  # of the time that may go to further trials


class _DraftGroup(Group):
    """The draft model's copy of a sequence. Like a beam, it waits after each token for the host to extend it."""

    lockstep = True
    sampled: Token | None = None

    def __init__(self, request: EngineRequest, target: Sequence) -> None:
        super().__init__(request, target.stop_checker, target.index)
        [self.sequence] = self.sequences
        self.sequence.short_rope, self.sequence.num_forks = target.short_rope, 0
        self.sequence.tokens, self.sequence.num_final = [], 0

    def take(self, sequence: Sequence, tokens: list[Token], queues: SequenceQueues) -> int:
        [self.sampled] = tokens
        return 0

    def close(self, ending: Ending, queues: SequenceQueues) -> None:
        while self.sequences:
            queues.retire(self.sequences.pop())


@dataclass
class _Chain:
    query: DraftQuery
    group: _DraftGroup
    proposal: Proposal = field(default_factory=Proposal)
    tip: int = -1
    acceptance: float = 1.0


class ModelDrafter(Drafter):
    def __init__(self, runner: PlainRunner, vocab_size: int, *, reuse_prefixes: bool) -> None:
        limits = runner.limits
        self.queues = RequestQueues(KVCacheManager(limits, reuse_prefixes=reuse_prefixes), "max_utilization")
        self._scheduler = Scheduler(self.queues, Chunking(), Speculation())
        self._runner = runner
        self._vocab_size = vocab_size
        self._costs = StepCosts(limits.balance_rows)
        self._timing: tuple[int, float] | None = None  # a step's rows and seconds, which `_costs` has yet to see
        self._groups: dict[Sequence, _DraftGroup] = {}
        self._mean_rate = 0.65  # the running mean of its tokens' acceptance rate
        self._needed = 0.5  # the recent share of queries for which no cheaper drafter had as good a guess
        self._trials = _TRIAL_CALLS
        self._credit = 0.0

    def propose(self, queries: list[DraftQuery], budget: DraftBudget) -> list[Proposal | None]:
        chosen, _ = self._select(queries, budget)
        self._trials = max(0, self._trials - bool(chosen))
        chains = {query.sequence: _Chain(query, self._catch_up(query.sequence)) for query in chosen}
        growing = list(chains.values())
        while growing:
            self._run()
            growing = [chain for chain in growing if self._grow(chain, budget)]
            if growing and self._net_gain([chain.acceptance for chain in growing], budget) <= 0:
                break
            for chain in growing:  # its slot has the new token already, so nothing is sent to the device
                self.queues.extend(chain.group.sequence, len(chain.group.sequence.tokens))
        return [chains[query.sequence].proposal if query.sequence in chains else None for query in queries]

    def forecast(self, queries: list[DraftQuery], budget: DraftBudget) -> list[Proposal | None]:
        chosen, gain = self._select(queries, budget)
        return [Proposal(bonus=gain / len(chosen)) if query in chosen else None for query in queries]

    def release(self, sequence: Sequence) -> None:
        if group := self._groups.pop(sequence, None):
            group.close(Ending("cancelled"), self.queues)

    def _select(self, queries: list[DraftQuery], budget: DraftBudget) -> tuple[list[DraftQuery], float]:
        """Returns the queries that are worth drafting for, and the tokens that a step should gain net of its cost."""
        always = budget.token_seconds == math.inf
        chosen = [query for query in queries if always or query.rate_to_beat < self._mean_rate]
        self._needed += 0.1 * (len(chosen) / len(queries) - self._needed)
        if not chosen or always:
            return chosen, 0.0
        if self._trials and self._needed > 0.8:  # a trial is not worth it where cheaper drafters mostly do well
            return chosen, len(chosen) * self._mean_rate
        if not self._costs.known:
            return [], 0.0
        net_gain = self._net_gain([1 - query.rate_to_beat / self._mean_rate for query in chosen], budget)
        behind = sum(self._backlog(query.sequence) for query in chosen)
        catching_up = (self._costs(behind) - self._costs(len(chosen))) / budget.token_seconds
        horizon = min(_HORIZON, max(query.sequence.tokens_left for query in chosen) / 2)
        if self._needed * net_gain * horizon > catching_up:
            return chosen, net_gain
        self._credit += _TRIAL_SHARE * len(queries)
        if self._credit > catching_up + _TRIAL_CALLS * self._costs(len(chosen)) / budget.token_seconds:
            self._credit, self._trials = 0.0, _TRIAL_CALLS
        return [], 0.0

    def _net_gain(self, acceptance: list[float], budget: DraftBudget) -> float:
        """The net gain, in tokens, of one more draft step for chains whose tips have these acceptance rates."""
        gain = sum(max(own * self._mean_rate - budget.min_acceptance, 0) for own in acceptance)
        return gain - self._costs(len(acceptance)) / budget.token_seconds

    def _backlog(self, target: Sequence) -> int:
        group = self._groups.get(target)
        if group is None or group.sequence.slot is None:
            return len(target.tokens) + target.source_length
        return max(1, len(target.tokens) - group.sequence.num_computed)

    def _catch_up(self, target: Sequence) -> _DraftGroup:
        """Gives the draft model's sequence the target's tokens in place of its own rejected drafts, and queues it."""
        if target not in self._groups:
            self._groups[target] = _DraftGroup(self._own_request(target), target)
        group, last = self._groups[target], len(target.tokens) - 1  # the last token always runs, for its logits
        own, start, limits = group.sequence, group.sequence.num_final, self._runner.limits
        if limits.pages_for_sequence(len(target.tokens)) > limits.num_pages:
            group.close(Ending("length"), self.queues)  # it could never be admitted, and would block the queue
        if group.finished:  # or its logits were NaN
            return group
        while start < min(len(own.tokens), last) and own.tokens[start] == target.tokens[start]:
            start += 1
        own.tokens[start:], own.num_final = self._clamp_ids(target.tokens[start:]), last
        self.queues.extend(own, start)
        return group

    def _own_request(self, target: Sequence) -> EngineRequest:
        """The draft model runs without the target's adapter, soft prompt, grammar and logits processors."""
        wanted = target.request.sampling
        sampling = Sampling(
            rules=wanted.rules and self._own_rules(wanted.rules),
            top_k=wanted.top_k if wanted.top_k < self._vocab_size else 0,
            **{name: getattr(wanted, name) for name in ("temperature", "top_p", "min_p", "typical_p", "seed")},
            logprobs=min(_ALTERNATIVES, self._vocab_size),
        )
        if source := target.request.source:
            source = replace(source, tokens=self._clamp_ids(source.tokens), embeddings=None)
        plain = {"adapter": None, "inputs": None, "draft": None, "streaming": False, "returns_encoder_output": False}
        return replace(target.request, sampling=sampling, source=source, extra_keys={}, pixels={}, **plain)

    def _own_rules(self, rules: Rules) -> Rules:
        """The two vocabularies may differ in their padding."""
        bias, size = {id: value for id, value in rules.bias.items() if id < self._vocab_size}, 4 * self._vocab_size
        dense_bias = rules.dense_bias and rules.dense_bias[:size].ljust(size, b"\0")
        allowed = [id for id in rules.allowed if id < self._vocab_size]
        rules = replace(rules, bias=bias, dense_bias=dense_bias, allowed=allowed)
        return replace(rules, edited=False, masked=False, budgeted=False, exposed=False)

    def _clamp_ids(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _run(self) -> None:
        """Steps until each queued sequence has sampled a token. Those that find no room in the KV cache drop out."""
        while step := self._scheduler.schedule():
            began = time.monotonic()
            self._runner.forward(step.plan)
            pending = self._runner.sample()
            if self._timing:  # the last step's, while a GPU runs this one
                self._costs.observe(*self._timing)
            self._scheduler.complete(step, pending())
            rows = step.plan.num_rows + sum(each.source.length for each in step.plan.encodings)
            self._timing = rows, time.monotonic() - began
            if not self.queues.waiting and not any(sequence.backlog for sequence in self.queues.running):
                return
        while sequence := self.queues.waiting.first():
            self.queues.withdraw(sequence.group)

    def _grow(self, chain: _Chain, budget: DraftBudget) -> bool:
        """Adds the sampled token to a chain, with its runners-up as leaves. Returns whether the chain may go on."""
        token, chain.group.sampled = chain.group.sampled, None
        if token is None or not math.isfinite(token.logprob):
            return False
        query, proposal, parent, own = chain.query, chain.proposal, chain.tip, chain.group.sequence
        own.tokens.append(token.id)
        confidence = 0.3 + 0.69 * math.exp(token.logprob)
        chain.tip = proposal.add(token.id, parent, confidence)
        for id, logprob in token.top:
            if id != token.id:
                proposal.add(id, parent, 0.29 * math.exp(logprob) ** 0.5)  # below any chain token's: calibrated apart
        self._mean_rate += 0.05 * (query.acceptance(confidence) - self._mean_rate)
        chain.acceptance *= query.acceptance(confidence)
        has_room = own.slot is not None and len(own.tokens) - len(query.sequence.tokens) < query.max_nodes
        return has_room and chain.acceptance * self._mean_rate >= budget.min_acceptance
