"""Scheduling a vision tower. Pages hold 4 tokens, and encoding an image costs two rows for each of its tokens."""

import random
from typing import get_args

import pytest
from msgspec.structs import replace

from headlong.types.images import ImageSpan, Pixels, VisionInfo
from headlong.types.limits import Limits
from headlong.types.options import ChunkingPolicy
from headlong.types.steps import Draft, PromptInputs
from tests.engine.fake_model import VOCAB
from tests.engine.rig import Rig

VISION = VisionInfo(kind="gemma3", patch_size=1, merge_size=1, max_tokens=12, token_cost=2)
PIXELS = Pixels(data=b"", height=0, width=0, mean=(0, 0, 0), std=(1, 1, 1))


def make_rig(bidirectional=False, **settings):
    sizes = {"max_model_len": 128, "num_pages": 200, "max_num_batched_tokens": 20, "max_logit_rows": 20}
    return Rig(vision=replace(VISION, is_bidirectional=bidirectional), **sizes | {"max_num_seqs": 4} | settings)


def submit(rig, *parts, max_tokens=2, **fields):
    """A part is a list of tokens, or an image's name and its number of tokens."""
    prompt, spans = [], []
    for part in parts:
        if isinstance(part, tuple):
            spans.append(ImageSpan(key=repr(part).encode(), start=len(prompt), rows=1, columns=part[1], stride=part[1]))
        prompt += [0] * part[1] if isinstance(part, tuple) else part
    fields |= {"extra_keys": {span.start: span.key for span in spans}, "pixels": {span.key: PIXELS for span in spans}}
    return rig.submit(prompt, max_tokens, inputs=PromptInputs(images=spans), **fields)


def encoded(rig):
    return [[each.key[2:3].decode() for each in plan.images] for plan in rig.runner.plans if plan.images]


def check_plans(rig):
    """Replays the plans as a runner would. Returns how many images were evicted."""
    limits, cached, admitted, evicted = rig.runner.limits, {}, {}, 0
    sizes = {span.key: span.num_tokens for request in rig.requests for span in request.inputs.images}
    for plan in rig.runner.plans:
        admitted |= {admission.slot: admission for admission in plan.admissions}
        for key in plan.evicted_images:
            del cached[key]
            evicted += 1
        for image in plan.images:
            assert image.key not in cached
            cached[image.key] = sizes[image.key]
        assert sum(cached.values()) <= limits.image_cache_tokens and plan.num_rows <= limits.max_num_batched_tokens
        chunks = [entry for entry in plan.entries if entry.backlog > 1]
        cost = sum(entry.count for entry in chunks) + sum(2 * sizes[image.key] for image in plan.images)
        assert cost <= limits.max_num_batched_tokens or len(chunks) == len(plan.images) == 1
        for entry in chunks:
            first = len(admitted[entry.slot].tokens) - entry.backlog
            for span in admitted[entry.slot].inputs.images:
                assert span.key in cached or span.end <= first or span.start >= first + entry.count
                is_cut = any(span.start < index < span.end for index in (first, first + entry.count))
                assert not (is_cut and limits.vision.is_bidirectional)
    return evicted


def test_images_of_several_requests_share_a_step_within_its_budget():
    rig = make_rig()
    for name in "abc":
        submit(rig, (name, 3), [1])
    rig.finish()
    assert encoded(rig) == [["a", "b"], ["c"]]


@pytest.mark.parametrize(("bidirectional", "rows"), [(False, 8), (True, 12)])
def test_an_image_over_the_budget_is_the_only_prefill_and_streams_go_on(bidirectional, rows):
    rig = make_rig(bidirectional, max_rows_beside_streams=8)
    submit(rig, [1], max_tokens=20, streaming=True)
    rig.step()
    submit(rig, [2, 3], ("a", 12), [4]), submit(rig, [5] * 30)
    assert [rig.step(), rig.step()] == [{0: 1, 1: 2}, {0: 1, 1: rows}]
    rig.finish()


@pytest.mark.parametrize(("bidirectional", "cached"), [(False, 16), (True, 4)])
def test_another_question_encodes_nothing_twice_and_another_image_shares_no_page(bidirectional, cached):
    rig, text = make_rig(bidirectional), [1] * 6
    for image, question in ("a", [2] * 9), ("a", [3] * 9), ("b", [2] * 9), ("a", [2] * 9 + [4] * 9):
        submit(rig, text, (image, 12), question)
        rig.finish()
    assert encoded(rig) == [["a"], ["b"]]
    assert [update.num_cached_tokens for update in rig.endings.values()] == [0, cached, 4, 24]


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("max_steps_in_flight", [1, 2])
@pytest.mark.parametrize("chunking_policy", get_args(ChunkingPolicy))
def test_a_random_load(monkeypatch, bidirectional, max_steps_in_flight, chunking_policy):
    monkeypatch.setattr(Limits, "image_cache_tokens", 20)
    evicted = preemptions = 0
    for seed in range(12):
        rng, settings = random.Random(seed), {"num_pages": 60, "windows": (0, 6), "max_model_len": 64}
        rig = make_rig(
            bidirectional, max_steps_in_flight=max_steps_in_flight, chunking_policy=chunking_policy, **settings
        )
        for _ in range(20):
            parts = []
            for name in rng.choices("abcdef", k=rng.randrange(4)):
                parts += [[1] * rng.choice([0, 1, 5]), (name, rng.choice([1, 5, 12]))]
            fields = rng.choice([{}, {"scored": True}, {"beams": 2}, {"width": 2}, {"draft": Draft([1, 2], [-1, 0])}])
            fields |= {"streaming": not fields and rng.random() < 0.5, "priority": rng.choice([0.5, 0.5, 1])}
            submit(rig, *parts, rng.choices(range(VOCAB), k=rng.randint(1, 4)), max_tokens=rng.randint(1, 8), **fields)
            for _ in range(rng.randrange(4)):
                rig.step()
        rig.finish()
        evicted, preemptions = evicted + check_plans(rig), preemptions + rig.stats.preemptions
    assert evicted and preemptions


@pytest.mark.parametrize("chunking_policy", get_args(ChunkingPolicy))
def test_a_prompt_that_waits_for_the_cache_leaves_its_rows_to_the_one_that_holds_it(monkeypatch, chunking_policy):
    monkeypatch.setattr(Limits, "image_cache_tokens", 20)
    rig = make_rig(max_num_batched_tokens=8, max_logit_rows=8, chunking_policy=chunking_policy)
    submit(rig, ("a", 12), [1], priority=0.5)
    rig.step()
    submit(rig, ("b", 12), [2], priority=1)
    rig.finish()
    assert encoded(rig) == [["a"], ["b"]] and len(rig.endings) == 2
