"""An engine that freezes, fails or is killed. Each request that it had accepted ends once, with an error."""

import asyncio
import dataclasses
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from headlong import AsyncLLM, EngineError, Request, SamplingParams
from headlong.runner.model_runner import ModelRunner
from tests.api.test_async_llm import collect, run
from tests.faults.harness import engine_in_a_thread, only_error
from tests.server.harness import CHAT, COMPLETIONS, events, refusal, serve_in_thread, wait_until
from tests.server.tgi.clients import body, complaint, stream

LONG = 100_000
CALLS = [  # each gives the message of its error
    lambda api: refusal(api.post(CHAT, max_tokens=LONG), 503)["message"],
    lambda api: refusal(api.post(COMPLETIONS, prompt=["a", "b"], max_tokens=LONG), 503)["message"],
    lambda api: only_error(events(api.post(CHAT, max_tokens=LONG, stream=True)))["message"],
    lambda api: only_error(events(api.post(COMPLETIONS, prompt=["a", "b"], max_tokens=LONG, stream=True)))["message"],
    lambda api: complaint(api.http.post("/generate", json=body(max_new_tokens=LONG)), 503, "incomplete_generation"),
    lambda api: only_error(stream(api, max_new_tokens=LONG)),
]
NUM_PROMPTS = len(CALLS) + 2


def call_every_route(api, pool):
    calls = [pool.submit(call, api) for call in CALLS]
    wait_until(lambda: len(api.llm._client._open) == NUM_PROMPTS)
    return calls


def assert_down(api, calls, cause):
    assert [cause in call.result() for call in calls] == [True] * len(CALLS)
    with pytest.raises(httpx.TransportError):  # the server stops too
        wait_until(lambda: api.http.get("/health").status_code != 503)
        pytest.fail("the server is healthy without its engine")


def test_a_killed_engine_ends_the_requests_of_every_route(vast_model):
    with ThreadPoolExecutor(len(CALLS)) as pool, serve_in_thread(vast_model, threads=1, max_num_seqs=5) as api:
        calls = call_every_route(api, pool)
        api.wait_for(running=5, waiting=NUM_PROMPTS - 5)
        api.llm._client._host._process.kill()
        assert_down(api, calls, "SIGKILL")


def test_a_step_that_blocks_and_then_raises_fails_health_and_then_the_requests(vast_model, gate, monkeypatch):
    """https://github.com/vllm-project/vllm/pull/36451"""
    with (
        ThreadPoolExecutor(len(CALLS)) as pool,
        engine_in_a_thread(),
        serve_in_thread(vast_model, threads=1, stall_seconds=0.1) as api,
    ):
        calls = call_every_route(api, pool)
        wait_until(lambda: "has not finished a step" in api.http.get("/health").text)
        assert api.http.get("/health").status_code == 503 and not any(call.done() for call in calls)
        monkeypatch.setattr(ModelRunner, "forward", lambda runner, plan: 1 / 0)
        gate.release()
        assert_down(api, calls, "ZeroDivisionError")


def test_a_killed_engine_ends_each_output_once_whatever_its_state(vast_model):
    """One is paused because nobody reads it, four run, and the last waits."""
    kinds = [{"n": 2}, {"beam_width": 2, "n": 2}, {"regex": "a*"}, {"logits_processor": lambda *_: None}, {}]

    async def main():
        async with AsyncLLM(vast_model, device="cpu", threads=1, max_num_seqs=6) as llm:

            async def reach(*state):
                while (llm.stats().running, llm.stats().waiting) != state:
                    await asyncio.sleep(0.01)

            unread = await llm.submit(Request("a", streaming=True))
            await reach(0, 1)
            requests = [Request("a", SamplingParams(max_tokens=LONG, **kind), streaming=True) for kind in kinds]
            readers = [asyncio.create_task(collect(await llm.submit(request))) for request in requests]
            await reach(6, 2)
            llm._client._host._process.kill()
            streams = [*await asyncio.gather(*readers), await collect(unread)]
            with pytest.raises(EngineError, match="SIGKILL"):
                await llm.submit(Request("a"))
            return streams

    for kind, (*earlier, last) in zip([*kinds, {}], run(main()), strict=True):
        assert not any(update.finished or update.error or update.outputs[0].finish_reason for update in earlier)
        assert (last.finished, last.fault) == (True, "engine") and "SIGKILL" in last.error
        assert [(each.index, each.finish_reason) for each in last.outputs] == [
            (index, "error") for index in range(kind.get("n", 1))
        ]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_timeout_holds_while_the_engine_hangs_and_it_serves_again_afterwards(vast_model, streaming):
    async def main():
        async with AsyncLLM(vast_model, device="cpu", threads=1) as llm:
            process, request = llm._client._host._process, Request("a", SamplingParams(n=2), streaming=streaming)
            process.send_signal(signal.SIGSTOP)
            try:
                updates = await collect(await llm.submit(dataclasses.replace(request, timeout=0.01)))
            finally:
                process.send_signal(signal.SIGCONT)
            return updates, await collect(await llm.submit(Request("a", SamplingParams(max_tokens=2))))

    [ended], [later] = run(main())
    assert (ended.error, [output.finish_reason for output in ended.outputs]) == (None, ["timeout"] * 2)
    assert len(later.outputs[0].token_ids) == 2
