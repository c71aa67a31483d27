"""What every streaming route does while its request waits, and when its client leaves."""

import json

import pytest

from headlong import AsyncLLM
from headlong.api.async_llm import OutputStream
from headlong.server.generation import Generation
from tests.server.agents.model import call, named_events, saying
from tests.server.harness import CHAT, HELLO, wait_until

RECEIVE = OutputStream.receive
ROUTES = {
    "/v1/messages": ({"messages": HELLO}, b'event: ping\ndata: {"type":"ping"}'),
    "/v1/responses": ({"input": "Hi"}, b'"sequence_number":2}'),
    CHAT: ({"messages": HELLO}, b"\n\n\n\n"),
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


def test_a_chat_is_kept_alive_after_its_first_token(agent, held):
    """As when it has been preempted."""
    body = {"messages": HELLO, "max_tokens": 9, "ignore_eos": True, "stream": True, "speculate": "off"}
    with agent.http.stream("POST", CHAT, json=body) as response:
        wait_until(lambda: held)
        stream, first = held[0]
        stream.loop.call_soon_threadsafe(RECEIVE, stream, first)
        blocks, text = response.iter_bytes(), b""
        while ROUTES[CHAT][1] not in text.partition(b"delta")[2]:
            text += next(blocks)
    assert b"[DONE]" not in text


@pytest.fixture
def always_quiet(monkeypatch):
    """A keep-alive follows each update, and each token is an update."""
    submit, start = AsyncLLM.submit, Generation.stream

    def stream(self, write, _, **ping):
        return start(self, write, 0, **ping)

    monkeypatch.setattr(AsyncLLM, "submit", lambda llm, sent, **_: submit(llm, sent, coalesce=False, packed=True))
    monkeypatch.setattr(Generation, "stream", stream)


def test_a_chat_is_kept_alive_while_a_call_is_held_back(agent, always_quiet):
    said = saying(agent, 'So<tool_call>{"arguments": {"a": 1}, "name": "f"}', speculate="off")
    text = agent.post(CHAT, **said, tools=[{"name": "f"}], max_tokens=99, stream=True, enable_thinking=False).text
    assert "\n\n\n\n" in text[text.index('"content":"S') : text.index('"name":"f"')]


def test_a_keep_alive_holds_all_that_a_response_has_sent(agent, always_quiet):
    """OpenAI's JavaScript client goes on from it, and fails if the item of the next delta is missing."""
    body = {"input": "Hi", "tools": [{"type": "custom", "name": "run"}], "stream": True, "speculate": "off"}
    body |= saying(agent, "So" + call("run", {"input": "ls"}), reasoning={"effort": "low"}, thinking_token_budget=3)
    sent, kinds = [], set()
    for event in named_events(agent.http.post("/v1/responses", json=body)):
        if event["type"] == "response.output_item.added":
            sent.append("")
        elif event["type"].endswith(".delta"):
            sent[-1] += event["delta"]
        elif event["type"] == "response.in_progress":
            items = event["response"]["output"]
            assert [item["content"][0]["text"] if "content" in item else item["input"] for item in items] == sent
            kinds |= {item["type"] for item in items if item["status"] == "in_progress"}
    assert kinds == {"reasoning", "message", "custom_tool_call"}


@pytest.mark.parametrize("route", list(ROUTES)[:2])
def test_a_client_that_leaves_cancels_its_request(agent, held, route):
    with agent.http.stream("POST", route, json=ROUTES[route][0] | {"max_tokens": 9, "stream": True}):
        wait_until(lambda: held)
        stream = held[0][0]
        assert not stream._closed
    wait_until(lambda: stream._closed)
