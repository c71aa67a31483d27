"""Random traffic on cramped engines. The rig and the fake runner hold the invariants."""

import random
from collections import Counter
from typing import get_args

import pytest

from headlong.types.options import ChunkingPolicy, SchedulerPolicy
from tests.drafts import random_tree, stalled
from tests.engine.fake_runner import VOCAB, tokens_alone
from tests.engine.rig import Rig

SEEDS = range(25)


def random_limits(rng):
    page_size, length = rng.choice([1, 2, 4, 8]), rng.randint(10, 32)
    return {
        "max_model_len": length,
        "max_num_seqs": rng.randint(1, 6),
        "max_num_batched_tokens": rng.choice([1, 3, 8, 20, 64]),
        "num_pages": -(-length * rng.choice([2, 2, 3, 4, 8]) // (2 * page_size)),  # often just one request's worth
        "page_size": page_size,
        "max_draft_nodes": rng.choice([0, 3, 8]),
    }


def submit_random_job(rig, rng):
    limits = rig.runner.limits
    prompt = [rng.randrange(VOCAB) for _ in range(rng.randint(1, rng.choice([4, limits.max_model_len - 1])))]
    if rig.jobs and rng.random() < 0.6:  # repeats or continues an earlier job, often to the very end of a page
        earlier = rng.choice(rig.jobs)
        shared = earlier.prompt + [token.id for token in tokens_alone(earlier)]
        shared = shared[: rng.choice([rng.randint(1, len(shared)), limits.page_size * rng.randint(1, 3)])]
        prompt = (shared + rng.choice([[], prompt]))[: limits.max_model_len - 1]
    room = limits.max_model_len - len(prompt)
    rig.submit(
        prompt,
        rng.choice([room, rng.randint(1, room)]),
        seed=rng.randrange(2),
        priority=rng.choice([0.5, 0.5, rng.random()]),
        streaming=rng.random() < 0.7,
        eos_ids=frozenset({0} if rng.random() < 0.2 else ()),
        stop_token_ids=frozenset({1} if rng.random() < 0.1 else ()),
    )


def offer_drafts(rig, rng):
    for sequence in rig.engine.sequences.values():
        if sequence.slot is not None and rng.random() < 0.4:
            to_come = tokens_alone(sequence.job)[len(sequence.tokens) - len(sequence.job.prompt) :]
            truth = [token.id for token in to_come[: rng.randint(0, 5)]]
            sequence.draft = random_tree(rng, truth, rng.randint(1, 10), VOCAB)


def run_random_load(seed, **settings):
    """Returns how often the load met each feature."""
    rng = random.Random(seed)
    rig = Rig(**random_limits(rng), **settings)
    while len(rig.jobs) < 16 or (rig.engine.sequences and rng.random() < 0.98):
        while len(rig.jobs) < 16 and rng.random() < 0.3:
            submit_random_job(rig, rng)
        if rig.jobs and rng.random() < 0.04:
            rig.cancel(rng.randrange(len(rig.jobs)))
        if rng.random() < 0.2:
            with stalled(rig.engine):
                rig.step()
        offer_drafts(rig, rng)
        rig.step()
    rig.finish()
    stats = rig.stats
    assert stats.generated_tokens == sum(map(len, rig.streamed))
    assert stats.prefix_hit_tokens == sum(update.num_cached_tokens for update in rig.endings.values())
    return Counter(update.finish_reason for update in rig.endings.values()) + Counter(
        pauses=stats.preemptions,
        hits=stats.prefix_hit_tokens,
        copies=sum(len(plan.page_copies) for plan in rig.runner.plans),
        accepted=stats.accepted_tokens,
        rejected=stats.draft_tokens - stats.accepted_tokens,
    )


@pytest.mark.parametrize("max_steps_in_flight", [1, 2])
@pytest.mark.parametrize("caching", [True, False], ids=["caching", "no_caching"])
@pytest.mark.parametrize("chunking", get_args(ChunkingPolicy))
@pytest.mark.parametrize("policy", get_args(SchedulerPolicy))
def test_every_request_ends_with_the_tokens_that_it_gets_alone(policy, chunking, caching, max_steps_in_flight):
    settings = {
        "scheduler_policy": policy,
        "chunking_policy": chunking,
        "enable_prefix_caching": caching,
        "max_steps_in_flight": max_steps_in_flight,
    }
    met = sum((run_random_load(f"{seed} {settings}", **settings) for seed in SEEDS), Counter())
    assert set(met) == {"length", "stop", "cancelled", "accepted", "rejected"}.union(
        {"hits", "copies"} if caching else (), {"pauses"} if policy == "max_utilization" else ()
    )
