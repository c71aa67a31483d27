"""Streams from an engine in a process of its own."""

import asyncio
import shutil

import pytest

from headlong import AsyncLLM, EngineError, ModelError, Request, RequestError, SamplingParams
from tests.tiny import edit_json

ENDLESS = Request("a", streaming=True)
OPTIONS = {"device": "cpu", "threads": 1, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def vast_model(tiny_model, tmp_path_factory):
    """`tiny_model` with a context that no test lives to fill."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("vast") / "llama")
    edit_json(folder / "config.json", max_position_embeddings=2**18)
    return folder


@pytest.fixture(scope="module")
def engine(vast_model):
    with AsyncLLM(vast_model, **OPTIONS) as engine:
        yield engine


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))  # the limit only turns a hang into a failure


async def collect(updates):
    return [update async for update in updates]


def test_concurrent_streams_equal_the_outputs_of_an_engine_in_a_thread(engine, llm):
    requests = [
        Request("ab" * n, SamplingParams(max_tokens=10, seed=2**64 - n, logprobs=2, speculate="off"), streaming=n > 1)
        for n in range(1, 7)
    ]

    async def main():
        return await asyncio.gather(*(collect(engine.generate(request)) for request in requests))

    streams = run(main())
    assert [len(updates) for updates in streams] == [1, 10, 10, 10, 10, 10]
    for updates, whole in zip(streams, llm.generate(requests), strict=True):
        assert "".join(update.outputs[0].text for update in updates) == whole.outputs[0].text
        assert [entry for update in updates for entry in update.outputs[0].logprobs] == whole.outputs[0].logprobs


def test_a_bad_request_raises_at_the_first_iteration(engine):
    with pytest.raises(RequestError, match="prompt is empty"):
        run(anext(engine.generate(Request(""))))


def test_closing_a_stream_or_cancelling_its_task_cancels_the_request(engine):
    async def running_after_a_step():
        await collect(engine.generate(Request("a", SamplingParams(max_tokens=1))))
        return engine.stats().running

    async def main():
        task, stream = asyncio.create_task(collect(engine.generate(ENDLESS))), engine.generate(ENDLESS)
        await anext(stream)
        assert await running_after_a_step() == 2
        await stream.aclose()
        assert await running_after_a_step() == 1
        task.cancel()
        await asyncio.wait([task])
        assert await running_after_a_step() == 0

    run(main())


@pytest.mark.parametrize(
    ("end", "cause"),
    [(AsyncLLM.close, "closed"), (lambda engine: engine._client._host._process.kill(), "SIGKILL")],
    ids=["closed", "killed"],
)
def test_open_streams_end_with_the_engine(vast_model, end, cause):
    async def main():
        async with AsyncLLM(vast_model, **OPTIONS) as engine:
            stream = engine.generate(ENDLESS)
            await anext(stream)
            engine.check_health()
            end(engine)
            assert cause in (await collect(stream))[-1].error
            with pytest.raises(EngineError, match=cause):
                engine.check_health()

    run(main())


def test_an_error_at_start_up_keeps_its_type(tiny_copy):
    (tiny_copy / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"model\.safetensors is missing"):
        AsyncLLM(tiny_copy, **OPTIONS)
