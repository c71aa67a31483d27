"""Learns how often a drafter is right.

Verifying is sampling, so a guess is right exactly if it is the token that comes. Every proposal can therefore be judged
afterwards, also those that were never run, and learning costs no rows.
"""

from headlong.engine.drafter import Proposal

_BINS = 20
_PRIOR_WEIGHT = 6  # trials for which the drafter's own guess counts
_MEMORY = 300  # trials in a bin
_TRUST_WEIGHT = 3
_TRUST_DECAY = 0.95
_HIGHEST = 0.98


class Calibration:
    """Over all requests: from the chance that a drafter claims to the rate that it achieves."""

    def __init__(self) -> None:
        self.rates = [(index + 0.5) / _BINS for index in range(_BINS)]
        self._trials = [_PRIOR_WEIGHT] * _BINS

    def record(self, chance: float, hit: bool) -> None:
        index = _bin(chance)
        self._trials[index] = min(self._trials[index] + 1, _MEMORY)
        self.rates[index] += (hit - self.rates[index]) / self._trials[index]


class AcceptanceRates:
    """For one sequence, which may be easier or harder to guess than most."""

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._hits = self._expected = 0.0
        self._trust = 1.0

    def __call__(self, chance: float) -> float:
        rate = self._calibration.rates[_bin(chance)]
        return min(rate * self._trust / (rate * self._trust + 1 - rate), _HIGHEST)  # trust scales the odds ratio

    def judge(self, proposal: Proposal, tokens: list[int]) -> None:
        """`tokens` are those that followed the proposal's root."""
        parent, nodes = -1, range(proposal.num_probes, len(proposal.tokens))
        for token in tokens:
            children = [node for node in nodes if proposal.parents[node] == parent]
            for node in children:
                self._record(proposal.chances[node], proposal.tokens[node] == token)
            if (parent := next((node for node in children if proposal.tokens[node] == token), -1)) < 0:
                break

    def _record(self, chance: float, hit: bool) -> None:
        self._hits = self._hits * _TRUST_DECAY + hit
        self._expected = self._expected * _TRUST_DECAY + self._calibration.rates[_bin(chance)]
        self._trust = ((self._hits + _TRUST_WEIGHT) / (self._expected + _TRUST_WEIGHT)) ** 2
        self._calibration.record(chance, hit)


def _bin(chance: float) -> int:
    return min(int(chance * _BINS), _BINS - 1)
