"""Adaptive speculative decoding: picks the draft nodes that give the most tokens per second, which may be none."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from headlong.engine.sequence import Sequence
from headlong.speculation.acceptance import AcceptanceRates, Calibration
from headlong.speculation.costs import MIN_SPEED_UP, StepCosts
from headlong.speculation.device_drafts import DeviceDraftSizer
from headlong.speculation.drafter import DraftBudget, Drafter, DraftQuery, Proposal
from headlong.speculation.trees import Tree
from headlong.types.limits import Limits
from headlong.types.steps import Draft, DraftExpansion

_MOST_NODES = 48  # for one sequence, unless the caller asks for more
_TRIAL_PERIOD = 128  # one offer in this many runs extra drafts, and one runs none, to keep the cost model current
_FORECAST_SEQUENCES = 8  # sampled in each step that runs ahead, to estimate the whole batch


@dataclass
class _DrafterState:
    """The state of one drafter for one sequence."""

    acceptance: AcceptanceRates
    proposal: Proposal | None = None  # the latest, kept until it can be scored
    root_length: int = 0
    probes: list[int] | None = None  # the probes' indices in the draft that ran


class _StepSize(NamedTuple):
    num_decoding: int
    num_rows: int  # without drafts
    budget: int
    decoding_seconds: float  # if the step had no prefill
    seconds: float


class Governor:
    def __init__(self, drafters: Mapping[str, Drafter], limits: Limits, fixed_nodes: int | None) -> None:
        """`drafters` come cheapest first. With `fixed_nodes` it always drafts, up to that many nodes per sequence."""
        self.costs = StepCosts(limits.balance_rows)
        self.device_sizer = DeviceDraftSizer(self.costs, limits)
        self._drafters = drafters
        self._limits = limits
        self._fixed_nodes = fixed_nodes
        self._calibrations = {name: Calibration() for name in drafters}
        self._states: dict[Sequence, dict[str, _DrafterState]] = {}
        self._wait_seconds = 0.0005  # the device's idle time if the host reads a step before it plans the next
        self._waiting_pays = False
        self._turn = 0
        self._num_offers = 0

    def offer(
        self, decoding: list[Sequence], num_rows: int, budget: int, *, runs_ahead: bool = False
    ) -> tuple[dict[Sequence, Draft], DraftExpansion | None]:
        """Drafts for a step that has `num_rows` rows and room for `budget` more, and the expansion that some need.

        The host can draft only if it has read the last step. A learned drafter on the device serves the rest.
        """
        drafts = self._draft_on_host(decoding, num_rows, budget) if decoding and not runs_ahead else {}
        if not self._limits.device_drafts:
            return drafts, None
        rest = decoding if runs_ahead else filter(self._leaves_to_device, decoding)
        chosen = [s for s in rest if self._device_may_draft(s) and s.has_sampled and s.tokens_left > 1]
        nodes = chosen and (self._fixed_nodes or self.device_sizer.choose(len(chosen), num_rows, budget))
        if not nodes or not (nodes := min(nodes, budget // len(chosen), self._limits.max_draft_nodes)):
            return drafts, None
        expansion = DraftExpansion.of([s.slot or 0 for s in chosen], nodes, self._limits)
        expanded = Draft([], [], num_expanded=min(nodes, expansion.num_nodes))
        return dict.fromkeys(chosen, expanded) | drafts, expansion

    def should_wait(self, running: list[Sequence]) -> bool:
        """Whether drafts from the host would pay for waiting until the step in flight has been read."""
        decoding = [s for s in running if s.backlog == 1 and s.tokens_left > 1]
        if not (candidates := [s for s in decoding if s.request.drafters]):
            return False
        if self._waiting_pays or (self._fixed_nodes and not all(map(self._leaves_to_device, candidates))):
            return True
        if self._fixed_nodes:
            return False
        stride = -(-len(candidates) // _FORECAST_SEQUENCES)
        self._turn += 1
        sample = candidates[self._turn % stride :: stride]
        step = self._step_size(len(decoding), len(decoding), (self._limits.max_logit_rows - len(decoding)) // stride)
        trees, _ = self._collect_proposals(sample, step, forecast=True)
        gain, seconds = self._choose(trees, step, scale=len(candidates) / len(sample))
        return self._pays(gain, seconds + self._wait_seconds, step)

    def observe_wait(self, seconds: float) -> None:
        self._wait_seconds += 0.1 * (min(seconds, 4 * self._wait_seconds) - self._wait_seconds)

    def release(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        for name in sequence.request.drafters:
            self._drafters[name].release(sequence)

    def _draft_on_host(self, decoding: list[Sequence], num_rows: int, budget: int) -> dict[Sequence, Draft]:
        if not (wanting := [s for s in decoding if s.request.drafters and not self._leaves_to_device(s)]):
            self._waiting_pays = False
            return {}
        step = self._step_size(len(decoding), num_rows, budget)
        trees, probes = self._collect_proposals(wanting, step, forecast=False)
        self._num_offers += 1
        trial = {_TRIAL_PERIOD // 2: 0, 0: 2}.get(self._num_offers % _TRIAL_PERIOD, 1)
        gain, seconds = self._choose(trees, step, trial_factor=1 if self._fixed_nodes else trial)
        self._waiting_pays = not self._fixed_nodes and self._pays(gain, seconds + self._wait_seconds, step)
        drafts = {}
        for sequence, tree in trees.items():
            if tree.chosen:
                state, nodes = probes.get(sequence, (None, []))
                drafts[sequence], indices = tree.draft(nodes)
                if state:
                    state.probes = indices
        return drafts

    def _leaves_to_device(self, sequence: Sequence) -> bool:
        """With a single drafter and a fixed draft size, the host has nothing to choose."""
        return bool(self._fixed_nodes) and self._device_may_draft(sequence)

    def _device_may_draft(self, sequence: Sequence) -> bool:
        """Whether the device may draft for it. For masks or a logits processor, the host must know the draft."""
        drafters = sequence.request.drafters
        wanted = drafters == ("draft",) if self._fixed_nodes else "draft" in drafters
        return self._limits.device_drafts and wanted and not sequence.is_guided(self._limits.max_draft_nodes)

    def _step_size(self, num_decoding: int, num_rows: int, budget: int) -> _StepSize:
        return _StepSize(num_decoding, num_rows, budget, self.costs(num_decoding), self.costs(num_rows))

    def _collect_proposals(
        self, sequences: list[Sequence], step: _StepSize, *, forecast: bool
    ) -> tuple[dict[Sequence, Tree], dict[Sequence, tuple[_DrafterState, list[int]]]]:
        most = min(self._limits.max_draft_nodes, step.budget)
        if not sequences or most <= 0 or not (self._fixed_nodes or self.costs.known):
            return {}, {}
        draft_budget, probes = self._draft_budget(step), {}
        trees = {s: Tree(size) for s in sequences if (size := min(most, s.tokens_left - 1, self._most_nodes(s))) > 0}
        for name, drafter in self._drafters.items():
            states = {sequence: self._state(sequence, name) for sequence in trees if name in sequence.request.drafters}
            if not states:
                continue
            queries = [self._query(sequence, state, trees[sequence]) for sequence, state in states.items()]
            proposals = (drafter.forecast if forecast else drafter.propose)(queries, draft_budget)
            for (sequence, state), proposal in zip(states.items(), proposals, strict=True):
                vocab_size = sequence.request.sampling.vocab_size or self._limits.vocab_size
                if proposal and max(proposal.tokens, default=0) >= vocab_size:  # a soft prompt's ids cannot be drafted
                    proposal.tokens = [token if token < vocab_size else 0 for token in proposal.tokens]
                state.proposal, state.root_length = proposal, len(sequence.tokens)
                if proposal and (nodes := trees[sequence].merge(proposal, state.acceptance)):
                    probes[sequence] = state, nodes
        return trees, probes

    def _most_nodes(self, sequence: Sequence) -> int:
        return self._fixed_nodes or max(_MOST_NODES, sequence.request.lookahead.num_drafts)

    def _state(self, sequence: Sequence, name: str) -> _DrafterState:
        states = self._states.setdefault(sequence, {})
        return states.get(name) or states.setdefault(name, _DrafterState(AcceptanceRates(self._calibrations[name])))

    def _query(self, sequence: Sequence, state: _DrafterState, tree: Tree) -> DraftQuery:
        if state.proposal:
            state.acceptance.score(state.proposal, sequence.tokens[state.root_length :])
        samples = None
        if state.probes is not None and sequence.probe_samples:
            samples = [sequence.probe_samples[0], *(sequence.probe_samples[1 + index] for index in state.probes)]
            state.probes = sequence.probe_samples = None
        return DraftQuery(sequence, tree.max_nodes, state.acceptance, tree.best_acceptance, samples)

    def _draft_budget(self, step: _StepSize) -> DraftBudget:
        if self._fixed_nodes:
            return DraftBudget(0.0, math.inf)
        token_seconds = step.decoding_seconds / step.num_decoding
        row_seconds = min(self._extra_seconds(step, rows) / rows for rows in (1, 3, 7, 15))
        return DraftBudget(max(row_seconds / token_seconds, 0.001), token_seconds)

    def _choose(
        self, trees: dict[Sequence, Tree], step: _StepSize, *, scale: float = 1, trial_factor: int = 1
    ) -> tuple[float, float]:
        """Takes bids, best first, up to the highest throughput. Returns the tokens and seconds that they add.

        A `trial_factor` other than 1 is a trial, which keeps about that many times as many bids.
        """
        bids = sorted(((bid, tree) for tree in trees.values() for bid in tree.bids()), key=lambda pair: -pair[0].worth)
        taken: list[tuple[Tree, set[int]]] = []
        gain, rows, best_count, best, best_speed_up = 0.0, 0, 0, (0.0, 0.0), MIN_SPEED_UP
        for bid, tree in bids:
            new = set(bid.nodes) - tree.chosen
            if len(tree.chosen) + len(new) > tree.max_nodes or rows + len(new) > step.budget:
                continue  # where a node did not fit, its children will not either
            tree.chosen |= new
            taken.append((tree, new))
            gain, rows = gain + bid.gain * scale, rows + len(new)
            outcome = gain, self._extra_seconds(step, rows * scale)
            if (speed_up := self._speed_up(*outcome, step)) > best_speed_up or self._fixed_nodes:
                best_count, best, best_speed_up = len(taken), outcome, speed_up
        for tree, new in taken[best_count if trial_factor == 1 else trial_factor * (best_count + 1) :]:
            tree.chosen -= new
        return best

    def _extra_seconds(self, step: _StepSize, rows: float) -> float:
        return self.costs(step.num_rows + rows) - step.seconds

    def _speed_up(self, gain: float, seconds: float, step: _StepSize) -> float:
        """The speed-up of decoding alone: a step's prefill rows take their time in any case."""
        return (1 + gain / step.num_decoding) / (1 + seconds / step.decoding_seconds)

    def _pays(self, gain: float, seconds: float, step: _StepSize) -> bool:
        """Whether host drafts beat both MIN_SPEED_UP and the device's own drafts, which need no wait."""
        device = self.device_sizer.best_speed_up(step.num_decoding) if gain > 0 and self._limits.device_drafts else 0
        return gain > 0 and self._speed_up(gain, seconds, step) > max(device, MIN_SPEED_UP)
