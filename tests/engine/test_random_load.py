"""Random traffic on engines with tight limits. The rig and the fake runner check the invariants."""

import random
from collections import Counter
from typing import get_args

import pytest

from headlong.types.limits import Limits, RecurrentCache
from headlong.types.lookahead import LookaheadConfig
from headlong.types.messages import Pause, Resume, SetDraft, SetPriority, Stops
from headlong.types.options import ChunkingPolicy, SchedulerPolicy
from headlong.types.steps import Draft
from tests.drafts import always_draft, random_tree, stalled
from tests.engine.fake_model import VOCAB, tokens_alone
from tests.engine.rig import Rig, tables_of

SEEDS = range(15)


def random_limits(rng, max_steps_in_flight, recurrent):
    page_size, length = rng.choice([1, 2, 4, 8]), rng.randint(10, 32)
    seqs, window = rng.randint(1, 6), rng.randint(2, 9)
    limits = {
        "max_model_len": length,
        "max_num_seqs": seqs,
        "max_logit_rows": seqs + rng.choice([0, 4, 64]),
        "max_loras": rng.randint(1, 2),
        "max_num_batched_tokens": rng.choice([1, 3, 8, 20, 64]),
        "page_size": page_size,
        "max_draft_nodes": rng.choice([0, 3, 8]),
    }
    windows = rng.choice([(0,), (0,), (0,), (window,), (0, window, window), (0, 0, window), (window, window + 3)])
    num_cross = rng.choice([0, 0, 0, 1, 2])
    limits |= {"tables": tables_of(windows, num_cross), "max_source_len": 12 * bool(num_cross)}
    if recurrent:
        sizes = {"state_pages": rng.randint(1, 3), "entry_size": rng.randint(1, 3), "page_width": 2}
        interval = page_size * rng.randint(1, 2)
        sizes |= {"max_open": 1 + limits["max_draft_nodes"], "lag": rng.choice([0, 1, 3, 3])}
        limits["tables"] += (RecurrentCache(**sizes, interval=interval),)
    limits["num_stages"] = 3 if max_steps_in_flight == 3 else 1
    least = Limits(**limits, num_pages=0, max_steps_in_flight=max_steps_in_flight).pages_for_sequence(length)
    pages = least * rng.choice([2, 2, 3, 4, 8]) // 2  # often just one request's worth
    return limits | {"num_pages": pages, "num_host_pages": length % 3 * seqs**2}


def random_features(rng):
    width = rng.randint(2, 4)
    shape = rng.choice([{}, {"beams": width}, {"width": width}])
    extras = {
        "edited": True,
        "scored": True,
        "grammar": "any",
        "jump": rng.randint(1, 2),
        "adapter": rng.choice([b"a", b"b", b"c"]),
    }
    chosen = {name: value for name, value in extras.items() if rng.random() < 0.25}
    if "beams" not in shape:
        chosen["drafters"] = tuple(name for name in ("suffix", "lookahead", "draft") if rng.random() < 0.4)
        chosen["lookahead"] = LookaheadConfig(2, rng.randint(2, 3), 2)
    return shape | chosen | {"num_outputs": rng.choice([1, width]) if shape else 1}


def submit_random_request(rig, rng, features):
    limits = rig.runner.limits
    prompt = [rng.randrange(VOCAB) for _ in range(rng.randint(1, rng.choice([4, limits.max_model_len - 1])))]
    if rig.requests and rng.random() < 0.6:  # repeats or continues an earlier request, often to a page's very end
        earlier = rng.choice(rig.requests)
        shared = earlier.prompt + [token.id for token in tokens_alone(earlier)]
        shared = shared[: rng.choice([rng.randint(1, len(shared)), limits.page_size * rng.randint(1, 3)])]
        prompt = (shared + rng.choice([[], prompt]))[: limits.max_model_len - 1]
    room, source = limits.max_model_len - len(prompt), {}
    if limits.max_source_len:  # drawn from a few, so that sources repeat
        source = {"source": [rng.randrange(2)] * rng.choice([1, 5, 12]), "returns_encoder_output": rng.random() < 0.2}
    rig.submit(
        prompt,
        rng.choice([room, rng.randint(1, room)]),
        seed=rng.randrange(2),
        priority=rng.choice([0.5, 0.5, rng.random()]),
        fairness_key=rng.choice([None, "a call"]),
        streaming=rng.random() < 0.7,
        stops=Stops(
            eos_ids=frozenset({0} if rng.random() < 0.2 else ()), token_ids=frozenset({1} if rng.random() < 0.1 else ())
        ),
        short_length=limits.max_model_len // 2 * (limits.max_model_len % 4 == 0),
        short_offset=100,
        **source,
        **random_features(rng) if features else {},
    )


def random_draft(sequence, rng):
    if rng.random() < 0.5:
        return None
    to_come = tokens_alone(sequence.request, sequence.index)[len(sequence.output) :]
    return random_tree(rng, [token.id for token in to_come[: rng.randint(0, 5)]], rng.randint(1, 10), VOCAB)


def run_random_load(seed, features, recurrent=False, **settings):
    """Returns how often the load met each feature."""
    rng = random.Random(seed)
    rig = Rig(
        **random_limits(rng, settings["max_steps_in_flight"], recurrent),
        **settings,
        num_speculative_tokens=rng.choice([None, 5]),
    )
    if not features:
        always_draft(rig.engine, lambda sequence: random_draft(sequence, rng))
    slowness = rng.choice([0, 0.3])
    rig.threads.is_slow = lambda: rng.random() < slowness
    while len(rig.requests) < 16 or (rig.engine.groups and rng.random() < 0.98):
        while len(rig.requests) < 16 and rng.random() < 0.3:
            submit_random_request(rig, rng, features)
        if rng.random() < 0.3:
            rig.threads.catch_up()
        if rig.requests and rng.random() < 0.04:
            rig.cancel(rng.randrange(len(rig.requests)))
        if features and rig.requests and rng.random() < 0.2:
            id = rng.randrange(len(rig.requests))
            rig.engine.handle(rng.choice([Pause(id), Resume(id), SetPriority(id, rng.random())]))
        if rng.random() < 0.2:
            with stalled(rig.engine):
                rig.step()
        if features and rig.requests and rng.random() < 0.1 and not (request := rng.choice(rig.requests)).beams:
            limits = rig.runner.limits
            size = min(
                limits.max_draft_nodes, limits.max_num_batched_tokens - 1, limits.max_logit_rows - limits.max_num_seqs
            )
            rig.engine.handle(
                SetDraft(
                    request.id, Draft(rng.choices(range(VOCAB), k=size), list(range(-1, size - 1))) if size else None
                )
            )
        if rig.pool.has_unsaved and rng.random() < 0.1:
            rig.pool.save_batch()
            del rig.runner.tiers[rng.choice([name for name in rig.runner.tiers if isinstance(name, bytes)])]
        rig.step()
    for request in rig.requests:
        rig.engine.handle(Resume(request.id))
    rig.finish()
    stats = rig.stats
    assert features or stats.generated_tokens == sum(len(outputs[0]) for outputs in rig.streamed)
    assert stats.prefix_hit_tokens == sum(update.num_cached_tokens for update in rig.endings.values())
    return Counter(update.parts[0].finish_reason for update in rig.endings.values()) + Counter(
        preemptions=stats.preemptions,
        hits=stats.prefix_hit_tokens,
        from_disk=rig.runner.loaded[True],
        lost_on_disk=rig.runner.loaded[False],
        copies=sum(len(plan.page_copies) for plan in rig.runner.plans),
        expanded=sum(plan.expansion is not None for plan in rig.runner.plans),
        accepted=stats.accepted_tokens,
        rejected=stats.draft_tokens - stats.accepted_tokens,
    )


@pytest.mark.parametrize("features", [False, True], ids=["plain", "features"])
@pytest.mark.parametrize("max_steps_in_flight", [1, 2, 3])
@pytest.mark.parametrize("caching", [True, False], ids=["caching", "no_caching"])
@pytest.mark.parametrize("chunking", get_args(ChunkingPolicy))
@pytest.mark.parametrize("policy", get_args(SchedulerPolicy))
def test_every_request_ends_with_the_tokens_that_it_gets_alone(
    policy, chunking, caching, max_steps_in_flight, features
):
    settings = {
        "scheduler_policy": policy,
        "chunking_policy": chunking,
        "enable_prefix_caching": caching,
        "max_steps_in_flight": max_steps_in_flight,
    }
    met = sum((run_random_load(f"{seed} {settings}", features, **settings) for seed in SEEDS), Counter())
    assert set(met) == {"length", "stop", "cancelled", "accepted", "rejected"}.union(
        {"hits"} if caching else (),
        {"copies"} if caching or features else (),
        {"preemptions"} if policy == "max_utilization" or features else (),  # more beams than ever fit take turns
    )


@pytest.mark.parametrize("max_steps_in_flight", [1, 2])
@pytest.mark.parametrize("policy", get_args(SchedulerPolicy))
def test_with_a_learned_drafter(policy, max_steps_in_flight):
    on_device = max_steps_in_flight > 1
    settings = {"scheduler_policy": policy, "max_steps_in_flight": max_steps_in_flight}
    settings |= {"expansion_depth": 3, "keys_cover_next": True, "device_drafts": on_device}
    met = sum((run_random_load(f"{seed} {settings}", True, **settings) for seed in range(12)), Counter())
    assert met["accepted"] and met["hits"] and bool(met["expanded"]) == on_device


@pytest.mark.parametrize("features", [False, True], ids=["plain", "features"])
@pytest.mark.parametrize("max_steps_in_flight", [1, 2, 3])
@pytest.mark.parametrize("policy", get_args(SchedulerPolicy))
def test_with_recurrent_layers(policy, max_steps_in_flight, features):
    met = Counter()
    for seed in range(12):
        settings = {"scheduler_policy": policy, "max_steps_in_flight": max_steps_in_flight}
        settings |= {"enable_prefix_caching": seed % 4 > 0, "chunking_policy": get_args(ChunkingPolicy)[seed % 2]}
        if features and seed % 3 == 0:
            settings |= {"expansion_depth": 3, "keys_cover_next": True, "device_drafts": max_steps_in_flight == 2}
        met += run_random_load(f"{seed} {settings}", features, recurrent=True, **settings)
    assert met["accepted"] and met["rejected"] and met["hits"]
    assert features or bool(met["preemptions"]) <= (policy == "max_utilization")


@pytest.mark.parametrize("recurrent", [False, True], ids=["attention", "recurrent"])
@pytest.mark.parametrize("max_steps_in_flight", [1, 2, 3])
@pytest.mark.parametrize("policy", get_args(SchedulerPolicy))
def test_with_a_disk_that_loses_pages(policy, max_steps_in_flight, recurrent):
    settings, met = {"scheduler_policy": policy, "max_steps_in_flight": max_steps_in_flight}, Counter()
    for seed in range(12):
        met += run_random_load(
            f"{seed} {settings}", seed % 2, recurrent, **settings, disk_pages=[20, 200][seed % 3 > 0]
        )
    assert met["from_disk"] > met["lost_on_disk"] > 0
