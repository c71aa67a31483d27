"""Prefix caching for recurrent layers. Pages hold 4 tokens, a state takes 3, and checkpoints come every 8 tokens."""

import random
from typing import get_args

import pytest
from msgspec.structs import replace

from headlong.types.limits import FullCache, RecurrentCache
from headlong.types.options import ChunkingPolicy
from headlong.types.steps import Draft
from tests.drafts import always_draft, random_tree
from tests.engine.fake_model import VOCAB, tokens_alone
from tests.engine.rig import Rig

STATES = RecurrentCache(state_pages=3, entry_size=1, page_width=2, max_open=17, lag=0, interval=8)
TEXT = random.Random(0).choices(range(VOCAB), k=41)


def make_rig(**settings):
    sizes = {"max_model_len": 128, "num_pages": 200, "max_draft_nodes": 16}
    return Rig(**{"tables": (FullCache(), STATES)} | sizes | settings)


def answer(rig):
    return [token.id for token in tokens_alone(rig.requests[0])]


@pytest.mark.parametrize("max_steps_in_flight", [1, 2])
@pytest.mark.parametrize(("kept", "cached"), [(50, 88), (46, 80), (0, 36), (-2, 36)])
def test_a_second_turn_starts_near_where_it_leaves_the_first(max_steps_in_flight, kept, cached):
    rig = make_rig(max_steps_in_flight=max_steps_in_flight)
    rig.run(TEXT, 50)
    text = TEXT + answer(rig)
    assert rig.run([*text[: len(TEXT) + kept], 5 - text[min(len(TEXT) + kept, 90)], 0]) == cached


def test_an_answer_keeps_only_its_last_two_checkpoints():
    rig = make_rig()
    rig.run(TEXT, 50)
    assert sum(table == 1 for table, _ in rig.pool._page_of) == 3 * STATES.state_pages


def test_drafts_skip_no_checkpoint():
    rig, rng = make_rig(), random.Random(0)
    always_draft(rig.engine, lambda sequence: random_tree(rng, answer(rig)[len(sequence.output) :][:5], 9, VOCAB))
    rig.run(TEXT, 50)
    assert rig.stats.accepted_tokens > 30
    assert rig.run([*TEXT, *answer(rig), 0]) >= 80


@pytest.mark.parametrize("together", [False, True])
def test_a_prefix_that_two_requests_have_shared_is_a_hit_for_the_others(together):
    rig = make_rig()
    for ending in range(4):
        rig.submit(TEXT[:22] + [ending] * 15)
        if not together:
            rig.finish()
    rig.finish()
    assert [rig.endings[id].num_cached_tokens for id in range(4)] == [0, 0, 20, 20]


@pytest.mark.parametrize(("num_host_pages", "cached"), [(0, 0), (64, 36)])
def test_checkpoints_are_evicted_with_the_pages_and_spill_with_them(num_host_pages, cached):
    rig = make_rig(num_pages=30, max_model_len=48, num_host_pages=num_host_pages)
    for prompt in TEXT, [0] * 47, [1] * 47:
        rig.run(prompt)
    assert rig.run(TEXT) == cached


@pytest.mark.parametrize("nodes", [0, 4, 16])
def test_a_draft_takes_pages_only_for_its_nodes(nodes):
    rig, rng = make_rig(enable_prefix_caching=False), random.Random(0)
    always_draft(rig.engine, lambda _: nodes and random_tree(rng, [], nodes, VOCAB))
    sequence = rig.sequence(rig.submit(TEXT, 40))
    rig.step(), rig.step()
    assert len(sequence.tables[1].held) == STATES.state_pages + 1 + nodes // 2


def test_a_request_is_admitted_only_with_the_log_pages_for_its_own_draft():
    rig = make_rig(num_pages=25, max_model_len=48, enable_prefix_caching=False)
    rig.submit([1] * 9, 6)
    rig.submit([2] * 9, 20, draft=Draft([0] * 16, list(range(-1, 15))))
    rig.finish()
    assert (rig.stats.preemptions, rig.stats.draft_tokens) == (0, 16)


@pytest.mark.parametrize("max_steps_in_flight", [1, 2])
@pytest.mark.parametrize("chunking_policy", get_args(ChunkingPolicy))
@pytest.mark.parametrize(("endings", "cached"), [([0, 1, 2, 3], [0, 0, 40, 40]), ([0] * 4, [0, 48, 48, 48])])
def test_requests_wait_for_a_shared_prefix_of_several_chunks(max_steps_in_flight, chunking_policy, endings, cached):
    rig = make_rig(max_num_batched_tokens=14, max_steps_in_flight=max_steps_in_flight, chunking_policy=chunking_policy)
    for ending in endings:
        rig.submit(TEXT + [ending] * 10)
    rig.finish()
    assert [rig.endings[id].num_cached_tokens for id in range(4)] == cached


def test_a_second_turn_is_prefilled_in_one_step():
    rig = make_rig()
    rig.run(TEXT, 45)
    rig.submit([*TEXT, *answer(rig), *TEXT[:20]])
    assert rig.finish() == [{1: 26}]


def test_pages_that_a_second_turn_computes_again_are_evicted_no_sooner_than_its_others():
    rig = make_rig(num_pages=60, max_model_len=112)
    rig.run(TEXT, 45)
    rig.run([0] * 47)
    rig.run(second := [*TEXT, *answer(rig), *TEXT[:20]])
    rig.run([1] * 47)
    assert rig.run(second) == 100


@pytest.mark.parametrize("max_steps_in_flight", [1, 2])
def test_a_shared_prefix_stays_a_hit_while_states_fill_the_pool(max_steps_in_flight):
    tables, rng = (FullCache(), replace(STATES, state_pages=20)), random.Random(0)
    rig = make_rig(tables=tables, num_pages=200, max_num_seqs=32, max_steps_in_flight=max_steps_in_flight)
    for _ in range(24):
        rig.submit(TEXT + rng.choices(range(VOCAB), k=20), rng.randint(10, 40))
    rig.finish()
    assert [rig.endings[id].num_cached_tokens for id in range(24)] == [0, 0] + [40] * 22


@pytest.mark.parametrize("length", range(48, 56))
def test_drafts_that_cross_a_checkpoint_in_every_step_skip_none(length):
    rig, rng = make_rig(), random.Random(0)
    always_draft(rig.engine, lambda sequence: random_tree(rng, answer(rig)[len(sequence.output) :][:6], 6, VOCAB))
    rig.run(TEXT, length)
    kept = [*TEXT, *answer(rig)][: -STATES.interval]
    assert rig.run([*kept, 5 - answer(rig)[-STATES.interval]]) >= len(kept) - STATES.interval
