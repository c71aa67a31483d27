"""What every streaming route does while its request waits, and when its client leaves."""

import json

import pytest

from tests.server.agents.model import saying
from tests.server.harness import CHAT, HELLO, wait_until

ROUTES = {
    "/v1/messages": ({"messages": HELLO}, b'event: ping\ndata: {"type":"ping"}'),
    "/v1/responses": ({"input": "Hi"}, b'"sequence_number":2}'),
    CHAT: ({"messages": HELLO}, b"\n:\n\n"),
}


@pytest.fixture
def held(agent, monkeypatch):
    """The engine's updates are held in this list until the test delivers them, as if a prefill took that long."""
    monkeypatch.setattr("headlong.server.blocks.PING_SECONDS", 0.01)
    monkeypatch.setattr("headlong.server.openai.reply.KEEP_ALIVE_SECONDS", 0.01)
    deliveries = []
    monkeypatch.setattr("headlong.api.async_llm.OutputStream.receive", lambda *sent: deliveries.append(sent))
    return deliveries


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_is_kept_alive_until_its_first_token(agent, held, monkeypatch, route):
    fields, sign = ROUTES[route]
    with agent.http.stream("POST", route, json=fields | saying(agent, "Late", max_tokens=9, stream=True)) as response:
        blocks, text = response.iter_bytes(), b""
        while sign not in text:
            text += next(blocks)
        assert b"delta" not in text
        wait_until(lambda: held and held[-1][1].finished)
        monkeypatch.undo()
        stream = held[0][0]
        stream.loop.call_soon_threadsafe(lambda: [stream.receive(update) for _, update in held])
        text += b"".join(blocks)
    assert b'"Late"' in text
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith(b"data: {")]
    assert [each.get("sequence_number", at) for at, each in enumerate(events)] == list(range(len(events)))


@pytest.mark.parametrize("route", list(ROUTES)[:2])
def test_a_client_that_leaves_cancels_its_request(agent, held, route):
    with agent.http.stream("POST", route, json=ROUTES[route][0] | {"max_tokens": 9, "stream": True}):
        wait_until(lambda: held)
        stream = held[0][0]
        assert not stream._closed
    wait_until(lambda: stream._closed)
