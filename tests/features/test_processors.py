"""Logits processors, with the engine in a thread and in a process of its own."""

import asyncio
import dataclasses
import functools
import math
import sys
import threading
import time
from collections import defaultdict

import pytest
import torch

from headlong import LLM, AsyncLLM, Request, SamplingParams
from tests.features.oracle import EXACT, complete, greedy
from tests.tiny import random_prompt


def batched(ids, logits, tokens, clients):
    """Each request brings what is to be done for it as its client id."""
    for id, row, history, client in zip(ids, logits, tokens, clients, strict=True):
        client(id, row, history, len(ids))


@pytest.fixture(scope="module", params=[LLM, AsyncLLM])
def run(request, tiny_model):
    """Runs requests together, on an engine that must chunk and preempt them."""

    async def gather(requests):
        streams = [await engine.submit(each) for each in requests]
        return [await asyncio.wait_for(anext(stream), 60) for stream in streams]

    options = {"batched_logits_processor": batched, "max_num_batched_tokens": 12, "kv_cache_tokens": 128}
    with request.param(tiny_model, **options, **EXACT) as engine:
        yield engine.generate if request.param is LLM else lambda requests: asyncio.run(gather(requests))


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError


def raise_unspeakable(logits):
    raise Unspeakable


def count_up(id, logits, tokens, client_id):
    logits[tokens[-1] + 1] = 1e4


def test_one_call_for_each_token_in_order(run, never_late):
    calls, sizes = defaultdict(list), set()

    def own(id, logits, tokens, client_id):
        calls[id, "own"].append((tokens, logits.tolist()))
        assert client_id is shared

    def shared(id, logits, tokens, size):
        calls[id, "batched"].append((tokens, logits.tolist()))
        sizes.add(size)

    kinds = [(own, False), (None, True), (own, True), (None, False)]
    params = [
        greedy(
            40, logits_processor=p, apply_batched_logits_processor=b, return_generation_logits=True, prompt_logprobs=0
        )
        for p, b in kinds
    ]
    outputs = run([Request(random_prompt(20, seed), each, client_id=shared) for seed, each in enumerate(params)])
    for output, asked in zip(outputs, kinds, strict=True):
        [choice] = output.outputs
        seen = [
            (output.prompt_token_ids + choice.token_ids[:i], choice.generation_logits[i].tolist()) for i in range(40)
        ]
        assert [calls[output.request_id, kind] for kind in ("own", "batched")] == [seen if a else [] for a in asked]
    assert max(sizes) == 2


def test_edits_apply_in_order_and_before_the_rules(run):
    def shift(id, logits, tokens, client_id):
        return logits.roll(10)

    def roll_in_place(id, logits, tokens, size):
        logits.copy_(logits.roll(100))

    params = [
        greedy(3, logits_processor=count_up),
        greedy(3, logits_processor=[count_up, shift]),
        greedy(2, logits_processor=count_up, apply_batched_logits_processor=True),
        greedy(3, logits_processor=lambda *_: -torch.arange(301), no_repeat_ngram_size=1),
        greedy(3, logits_processor=count_up, beam_width=2),
    ]
    outputs = run([Request([1], each, client_id=roll_in_place) for each in params])
    assert [o.outputs[0].token_ids for o in outputs] == [[2, 3, 4], [12, 23, 34], [102, 203], [0, 2, 3], [2, 3, 4]]


@pytest.mark.parametrize(
    ("misdeed", "cause"),
    [
        (lambda logits: 1 / 0, "ZeroDivisionError"),
        (raise_unspeakable, "Unspeakable"),
        (lambda logits: sys.exit(), "SystemExit"),
        (lambda logits: logits[:5], "shape [5]"),
        (lambda logits: logits.resize_(5), "shape [5]"),
        (lambda logits: logits.expand(2, -1), "shape [2, 301]"),
        (lambda logits: logits.fill_(math.nan), "NaN"),
        (lambda logits: logits.fill_(-math.inf), "no token"),
    ],
    ids=["raises", "broken str", "exits", "returns too few", "shrinks", "returns too many", "nan", "bans all"],
)
def test_one_that_fails_ends_only_its_own_request(run, llm, misdeed, cause):
    failing = greedy(logits_processor=lambda id, logits, tokens, _: misdeed(logits) if len(tokens) == 4 else None)
    failed, guided, plain = run([Request([1], each) for each in (failing, greedy(logits_processor=count_up), greedy())])
    assert cause in failed.error
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", plain.outputs[0].token_ids[:3])
    assert guided.outputs[0].token_ids == list(range(2, 10))
    assert plain.outputs == complete(llm, [1], greedy())


def test_a_batched_one_that_raises_ends_only_the_requests_that_asked_for_it(run):
    params = [greedy(apply_batched_logits_processor=True, beam_width=2), greedy(logits_processor=count_up)]
    failed, spared = run([Request([1], each, client_id=lambda *_: 1 / 0) for each in params])
    assert "batched_logits_processor failed: ZeroDivisionError" in failed.error
    assert spared.outputs[0].token_ids == list(range(2, 10))


def test_one_may_inspect_its_request(executor):
    seen = []
    params = greedy(3, logits_processor=lambda id, *_: seen.append(executor.inspect(id).token_ids[0]))
    [output] = executor.pull(executor.submit(Request([1], params)), timeout=60)
    assert seen == [output.outputs[0].token_ids[:count] for count in range(3)]


@pytest.mark.parametrize("fields", [{}, {"n": 2}, {"beam_width": 2}, {"regex": "[a-z]+"}], ids=str)
def test_one_that_is_stuck_holds_up_no_other_request(run, llm, fields):
    """The first goes on only once the second has made all but its last token."""
    released = threading.Event()

    def processor(id, logits, tokens, client_id):
        if client_id == "stuck":
            assert released.wait(60)
        elif len(tokens) == 8:
            released.set()

    params = [greedy(logits_processor=processor, **fields), greedy(logits_processor=functools.partial(processor))]
    outputs = run([Request([1], each, client_id=name) for name, each in zip(("stuck", "free"), params, strict=True)])
    assert [output.outputs for output in outputs] == [complete(llm, [1], greedy(**own)) for own in (fields, {})]


def test_one_that_is_stuck_is_still_called_for_a_request_that_came_on_its_own(executor):
    released = threading.Event()
    params = greedy(1, logits_processor=lambda id, logits, tokens, wait: None if not wait or released.wait(60) else 1)
    stuck, free = (executor.submit(Request([1], params, client_id=wait)) for wait in (1, 0))
    assert executor.pull(free, timeout=30)
    released.set()
    assert executor.pull(stuck, timeout=30)[0].error is None


@pytest.mark.parametrize("is_batched", [False, True])
def test_one_that_a_calls_requests_share_need_not_be_thread_safe(tiny_model, is_batched):
    inside = threading.Lock()

    def slow(*_):
        assert inside.acquire(blocking=False)
        time.sleep(0.02)
        inside.release()

    params = greedy(3, apply_batched_logits_processor=True) if is_batched else greedy(3, logits_processor=slow)
    with LLM(tiny_model, batched_logits_processor=slow, max_num_batched_tokens=8, **EXACT) as llm:
        outputs = llm.generate([random_prompt(8, seed) for seed in range(4)], params)
    assert [output.error for output in outputs] == [None] * 4


def test_a_late_one_keeps_a_soft_prompt_and_a_callers_lossy_draft(llm):
    def slow(*_):
        time.sleep(0.02)

    table = torch.randn(2, llm.info.model.hidden_size, generator=torch.Generator().manual_seed(0))
    fields = {"prompt_embedding_table": table, "draft_tokens": [5, 6, 7], "acceptance_threshold": 1e-30}
    sampled = SamplingParams(max_tokens=6, seed=1, logprobs=0)
    requests = [
        Request([1, 301, 302], dataclasses.replace(sampled, logits_processor=p), **fields) for p in (slow, None)
    ]
    late, plain, _ = llm.generate([*requests, Request([2], greedy(400))])
    assert late.outputs == plain.outputs and plain.outputs[0].token_ids[:3] == [5, 6, 7]


def test_a_timeout_does_not_wait_for_one_that_is_stuck(executor):
    released = threading.Event()
    id = executor.submit(Request([1], greedy(logits_processor=lambda *_: released.wait(60) and None), timeout=0.05))
    [output] = executor.pull(id, timeout=30)
    released.set()
    assert (output.outputs[0].finish_reason, output.outputs[0].token_ids) == ("timeout", [])
