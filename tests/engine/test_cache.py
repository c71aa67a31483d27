"""Prefix reuse, eviction and copy on write. Pages hold 4 tokens."""

import pytest

from tests.engine.fake_model import tokens_alone
from tests.engine.rig import Rig

A, B, C, D = ([token] * 4 for token in range(4))
TAIL = [5]


@pytest.mark.parametrize(
    ("prompt", "cached"),
    [(A + B + TAIL, 8), (A + C + TAIL, 4), (A + B[:3] + TAIL, 4), (B + TAIL, 0), (C + B + TAIL, 0), (A + B, 7)],
)
def test_a_hit_is_whole_pages_from_the_start_but_never_the_last_token(prompt, cached):
    rig = Rig()
    rig.run(A + B + TAIL)
    assert rig.run(prompt) == cached
    assert rig.runner.plans[-1].entries[0].count == len(prompt) - cached


def test_nothing_is_reused_with_caching_off():
    rig = Rig(enable_prefix_caching=False)
    assert [rig.run(A + TAIL), rig.run(A + TAIL)] == [0, 0]


@pytest.mark.parametrize(("generated", "cached"), [(4, 4), (5, 8)])
def test_generated_tokens_are_reused_once_they_have_been_computed(generated, cached):
    rig = Rig()
    rig.run(A, generated)
    assert rig.run(A + [token.id for token in tokens_alone(rig.jobs[0])] + TAIL) == cached


def test_requests_that_arrive_together_compute_and_hold_their_prefix_once():
    rig = Rig()
    for seed in range(3):
        rig.submit(A + B + TAIL, 3, seed=seed)
    assert [rig.step(), rig.step()] == [{0: 9}, {0: 1, 1: 1, 2: 1}]
    assert rig.stats.used_pages == 2 + 3


def test_a_request_that_waits_for_a_prefix_computes_it_if_its_owner_is_cancelled():
    rig = Rig(max_num_batched_tokens=6, chunking_policy="equal_progress")
    rig.submit(A + B + TAIL)
    rig.submit(A + B + TAIL)
    assert rig.step() == {0: 6}
    rig.cancel(0)
    assert rig.finish() == [{1: 5}]


def test_a_shared_page_is_copied_before_it_is_written():
    rig = Rig()
    owner = rig.sequence(rig.submit(A + B, 8))
    rig.step()
    copier = rig.sequence(rig.submit(A + B, 8, seed=1))
    rig.step()
    assert copier.pages[0] == owner.pages[0] and copier.pages[1] != owner.pages[1]
    assert rig.runner.plans[-1].page_copies == [(owner.pages[1], copier.pages[1])]
    rig.finish()


@pytest.mark.parametrize(("prompt", "cached"), [(A, 4), (B, 0), (C, 4), (D, 4)])
def test_the_least_recently_used_page_is_evicted(prompt, cached):
    rig = Rig(num_pages=4, max_model_len=16)
    for page in (A, B, C, A, D):
        rig.run(page + TAIL)
    assert rig.run(prompt + TAIL) == cached


def test_a_prefix_is_evicted_from_its_end():
    rig = Rig(num_pages=4, max_model_len=16)
    rig.run(A + B + C + TAIL)
    rig.run(D + TAIL)
    assert rig.run(A + B + C + TAIL) == 8
