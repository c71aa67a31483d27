"""A message that cannot cross to or from the engine's process ends the open requests, which would otherwise hang."""

import pytest

from headlong import AsyncLLM, Request
from headlong.types.messages import Cancel
from tests.api.test_async_llm import collect, run, vast_model  # noqa: F401


@pytest.mark.parametrize(
    ("id", "cause"), [(object(), "could not be sent"), ("one", "ended with status 1")], ids=["unwritable", "unreadable"]
)
def test_open_requests_end_with_an_error(vast_model, id, cause):  # noqa: F811
    async def main():
        async with AsyncLLM(vast_model, device="cpu", threads=1) as llm:
            stream = await llm.submit(Request("a"))
            llm._client._host.send(Cancel(id))
            return await collect(stream)

    [output] = run(main())
    assert output.fault == "engine" and cause in output.error


def test_an_event_that_cannot_be_handled_ends_them_too(vast_model):  # noqa: F811
    async def main():
        async with AsyncLLM(vast_model, device="cpu", threads=1) as llm:
            llm._client.step_watchers = None  # so that the next report raises
            return await collect(await llm.submit(Request("a")))

    [output] = run(main())
    assert output.fault == "engine" and "could not be handled" in output.error
