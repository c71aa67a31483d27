"""Scheduling the encoder of an encoder-decoder. Pages hold 4 tokens, and a step 16."""

import random

import pytest

from tests.engine.rig import Rig

START = [0]


def make_rig(**settings):
    return Rig(max_source_len=20, max_num_batched_tokens=16, num_pages=64, **settings)


def encoded(rig):
    return [[encoding.source.length for encoding in plan.encodings] for plan in rig.runner.plans]


def test_sources_share_a_step_as_far_as_they_fit_whole():
    rig = make_rig()
    for token, length in enumerate([6, 7, 5, 3]):
        rig.submit(START, 2, source=[token] * length)
    rig.finish()
    assert encoded(rig)[:2] == [[6, 7], [5, 3]]


def test_long_sources_run_alone_and_take_turns_with_decoding():
    rig = make_rig()
    rig.submit(START, 9, source=[0])
    rig.step()
    for token in (1, 2):
        rig.submit(START, 9, source=[token] * 20)
    assert [rig.step() for _ in range(4)] == [{1: 1}, {0: 1, 1: 1}, {2: 1}, {0: 1, 1: 1, 2: 1}]


@pytest.mark.parametrize("shape", [{"beams": 3}, {"width": 3}], ids=["beams", "samples"])
def test_a_requests_sequences_hold_its_source_once(shape):
    rig = make_rig(enable_prefix_caching=False)
    rig.submit(START, 4, source=[1] * 20, **shape)
    rig.step(), rig.step()
    assert rig.stats.running == 3 and rig.stats.used_pages <= 5 + 3 + 1
    rig.finish()
    assert sum(map(len, encoded(rig))) == 1


def test_a_source_is_reused_only_under_the_same_adapter():
    rig = make_rig()
    assert [rig.run(START, source=[1] * 9, adapter=adapter) for adapter in (None, None, b"a")] == [0, 9, 0]


def test_equal_sources_that_arrive_together_are_encoded_once():
    rig = make_rig()
    for seed in range(3):
        rig.submit(START, 3, source=[1] * 4, seed=seed)
    rig.finish()
    assert sum(map(len, encoded(rig))) == 1


@pytest.mark.parametrize("of_source", [False, True])
def test_a_request_does_not_wait_for_the_same_work_at_a_lower_priority(of_source):
    def submit(tokens, priority):
        return rig.submit([0] if of_source else tokens, 1, source=tokens if of_source else None, priority=priority)

    rig = Rig(
        max_source_len=20 * of_source, max_num_batched_tokens=16 if of_source else 4, num_pages=128, max_num_seqs=8
    )
    submit([0], 0.5)
    submit([5] * 20, 0.0)
    rig.step()
    urgent, rng = submit([5] * 20, 1.0), random.Random(0)
    for _ in range(10):
        while rig.stats.waiting < 3:
            submit(rng.choices(range(5), k=20), 0.5)
        rig.step()
    assert urgent in rig.endings
