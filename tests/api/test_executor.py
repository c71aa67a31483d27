"""Requests that run in the background."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from headlong import EngineError, Executor, QueueFullError, Request, RequestError, SamplingParams
from headlong.runner.model_runner import ModelRunner
from tests.tiny import random_prompt

PLENTY = 10_000  # steps


def make_request(max_tokens, *, seed=0, **fields):
    return Request(random_prompt(20, seed), SamplingParams(max_tokens=max_tokens, seed=seed, logprobs=1), **fields)


def pull_to_end(executor, id):
    updates = executor.pull(id)
    while not updates[-1].finished:
        updates += executor.pull(id)
    return updates


def test_outputs_wait_to_be_pulled_once(executor, gate):
    ids = [executor.submit(make_request(tokens, client_id=f"asked {tokens}")) for tokens in (1, 2, 9)]
    assert (executor.num_ready(), executor.pull(timeout=0)) == (0, [])
    gate.release(PLENTY)
    [last] = executor.pull(ids[2])
    assert (last.request_id, last.client_id, last.finished, last.error) == (ids[2], "asked 9", True, None)
    assert [executor.num_ready(id) for id in (*ids, None)] == [1, 1, 0, 2]
    assert [output.request_id for output in executor.pull(ids[:2])] == ids[:2]
    assert executor.pull() == []
    with pytest.raises(RequestError, match="already pulled"):
        executor.pull(ids[0])


def test_a_stream_gives_a_token_each_step_and_adds_up_to_the_whole(executor, gate, llm):
    id, pieces = executor.submit(make_request(30, streaming=True)), []
    for step in range(1, 31):
        gate.release()
        [update] = executor.pull(id)
        assert update.finished == (step == 30)
        pieces += update.outputs
    [whole] = llm.generate(make_request(30))[0].outputs
    assert [piece.token_ids for piece in pieces] == [[token] for token in whole.token_ids]
    assert [piece.logprobs for piece in pieces] == [[entry] for entry in whole.logprobs]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert pieces[-1].cumulative_logprob == whole.cumulative_logprob


def test_cancelling_ends_a_request_that_runs_or_waits_and_spares_the_rest(executor, gate, llm):
    running, spared, waiting = (executor.submit(make_request(40, seed=seed, streaming=not seed)) for seed in range(3))
    gate.release()
    executor.pull(running)
    for id in (waiting, running, running, 12345):
        executor.cancel(id)
    gate.release(PLENTY)
    assert pull_to_end(executor, running)[-1].outputs[0].finish_reason == "cancelled"
    [[never_run]] = (output.outputs for output in executor.pull(waiting))
    assert (never_run.finish_reason, never_run.token_ids) == ("cancelled", [])
    assert executor.pull(spared)[0].outputs == llm.generate(make_request(40, seed=1))[0].outputs
    assert executor.stats().generated_tokens <= 40 + 2  # a step may have been planned before the cancel came
    assert (executor.stats().running, executor.stats().used_pages) == (0, 0)


def test_a_full_queue_refuses_until_a_request_ends(executor, gate):
    ids = [executor.submit(make_request(2)) for _ in range(3)]
    with pytest.raises(QueueFullError, match="max_queued_requests"):
        executor.submit(make_request(2))
    gate.release(PLENTY)
    executor.pull(ids[0])
    for id in (*ids[1:], executor.submit(make_request(2))):
        assert executor.pull(id)[0].outputs[0].finish_reason == "length"
    assert executor.pull() == []


def test_the_gauges_show_the_last_step(executor, gate):
    ids = [executor.submit(make_request(8, seed=seed, streaming=True)) for seed in range(3)]
    for _ in range(2):  # the first step may have been planned before the others came
        gate.release()
        executor.pull(ids[0])
    stats = executor.stats()
    assert (stats.steps, stats.running, stats.waiting, stats.used_pages, stats.total_pages) == (2, 2, 1, 4, 64)


def test_a_paused_stream_ignores_what_the_caller_does_with_its_updates(executor, gate, llm):
    id, _ = (executor.submit(make_request(20, streaming=True, priority=priority)) for priority in (0.1, 0.5))
    gate.release(2)
    updates = executor.pull(id)
    updates[0].prompt_token_ids.extend(updates[0].outputs[0].token_ids)
    executor.submit(make_request(2, priority=0.9))
    gate.release(PLENTY)
    updates += pull_to_end(executor, id)
    assert executor.stats().preemptions == 1
    streamed = [token for update in updates for token in update.outputs[0].token_ids]
    assert streamed == llm.generate(make_request(20))[0].outputs[0].token_ids


@pytest.mark.parametrize("timeout", [math.nan, "soon"])
def test_a_timeout_must_be_a_number(executor, gate, timeout):
    executor.submit(make_request(1))
    gate.release()
    with pytest.raises(RequestError, match="timeout"):
        executor.pull(timeout=timeout)


def test_a_timeout_may_be_past_or_endless(executor, gate):
    executor.submit(make_request(400))
    assert executor.pull(timeout=-1) == []
    gate.release(PLENTY)
    assert len(executor.pull(timeout=math.inf)) == 1


def test_threads_share_an_executor(tiny_model, llm):
    def run(seed):
        updates = pull_to_end(executor, executor.submit(make_request(25, seed=seed, streaming=True)))
        return "".join(update.outputs[0].text for update in updates)

    with Executor(tiny_model, device="cpu", threads=1) as executor, ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(run, range(12)))
    assert texts == [llm.generate(make_request(25, seed=seed))[0].outputs[0].text for seed in range(12)]


def test_an_engine_that_fails_ends_its_requests_and_refuses_more(executor, gate, monkeypatch):
    monkeypatch.setattr(ModelRunner, "forward", lambda runner, plan: 1 / 0)
    gate.release()
    [output] = executor.pull(executor.submit(make_request(2)))
    assert output.finished and output.outputs[0].finish_reason == "error" and "ZeroDivisionError" in output.error
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        executor.submit(make_request(2))
