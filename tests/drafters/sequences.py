"""Sequences for drafters and the governor, without an engine."""

import math

from headlong.engine.drafter import Market, Wish
from headlong.engine.samples import Samples
from headlong.engine.stop_checker import Referee
from headlong.types.messages import Job

AT_ANY_PRICE = Market(least_odds=0.0, token_seconds=math.inf)


def sequence_of(prompt, **fields):
    job = Job(**{"id": 0, "prompt": list(prompt), "max_tokens": 10_000} | fields)
    return Samples(job, Referee(job)).sequences[0]


def propose(drafter, sequence, max_nodes=64, *, market=AT_ANY_PRICE, samples=None):
    """As if the drafter's own chances were exact."""
    return drafter.propose([Wish(sequence, max_nodes, lambda chance: chance, 0.0, samples)], market)[0]
