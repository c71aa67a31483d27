"""/v1/messages, through Anthropic's own client."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.server.agents.model import CITY, CONTEXT, call, named_events, saying
from tests.server.agents.model import anthropic_refusal as refusal
from tests.server.harness import HELLO, KEY, MODEL, PATIENCE

ROUTE = "/v1/messages"
BODY = {"model": MODEL, "max_tokens": 200, "messages": HELLO}
WEATHER = {"name": "weather", "description": "Looks it up.", "input_schema": CITY}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def client(agent):
    """It sends its key in x-api-key."""
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(
        base_url=agent.url, api_key=KEY, max_retries=0, timeout=PATIENCE, http_client=http
    ) as client:
        yield client


def text(*texts):
    return [{"type": "text", "text": each} for each in texts]


def answer(client, **fields):
    """The message, which must be the same whole and streamed, and fit the client's types in both."""
    whole = Message.model_validate(client.messages.create(**BODY, extra_body=fields).to_dict())
    with client.messages.stream(**BODY, extra_body=fields) as stream:
        streamed = stream.get_final_message()

    def summary(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True, warnings=False) for block in message.content]
        usage = message.usage
        counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens, usage.output_tokens_details
        return blocks, message.stop_reason, message.stop_sequence, counts

    assert summary(whole) == summary(streamed)
    return whole


def test_a_text_is_the_chat_routes(agent, client):
    sampling = {"max_tokens": 12, "temperature": 0.8, "top_k": 40, "seed": 5}
    message, chat = answer(client, **sampling), agent.chat(extra_body=sampling)
    assert [block.text for block in message.content] == [chat.choices[0].message.content]
    assert (message.stop_reason, message.usage.output_tokens, message.model) == ("max_tokens", 12, MODEL)


def test_the_events_of_a_thought_a_text_and_two_calls(agent, client):
    fields = saying(agent, "Wait." + call("weather", {"city": "Oslo"}) + call("weather", {}), tools=[WEATHER])
    fields["thinking"] = {"type": "enabled", "budget_tokens": 5}
    thought, said, first, second = (message := answer(client, **fields)).content
    assert (thought.thinking, said.text, first.input, second.input) == ("ttttt", "Wait.", {"city": "Oslo"}, {})
    assert first.id != second.id and thought.signature and message.stop_reason == "tool_use"
    assert message.usage.output_tokens_details.thinking_tokens == 5 + len("</think>")

    found = named_events(agent.http.post(ROUTE, json=BODY | fields | {"stream": True}))
    steps = [(each.type, getattr(each, "index", None)) for each in map(EVENT.validate_python, without_pings(found))]
    blocks = [(f"content_block_{step}", index) for index in range(4) for step in ("start", "delta", "stop")]
    assert list(dict.fromkeys(steps)) == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]


def without_pings(events):
    return [each for each in events if each["type"] != "ping"]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_history_makes_the_prompt_of_the_same_chat(agent, client, prompts, as_chat, display):
    thinking = {"type": "enabled", "budget_tokens": 3, "display": display}
    fields = saying(agent, "So." + call("weather", {"city": "Oslo"}), tools=[WEATHER], thinking=thinking)
    reply = answer(client, **fields)
    assert reply.content[0].thinking == ("" if display == "omitted" else "ttt")
    id = reply.content[-1].id
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    results = [
        {"type": "tool_result", "tool_use_id": id, "content": text("no", "sky"), "is_error": True},
        {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}},
    ]
    history = [
        {"role": "user", "content": [document]},
        *HELLO,
        {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": results},
        {"role": "system", "content": text("Note.")},
    ]
    asked = {"model": MODEL, "messages": history, "system": text("A", "B"), "tools": [WEATHER]}
    client.messages.create(**asked, max_tokens=1)
    calls = [{"id": id, "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
    chat = [
        {"role": "system", "content": "A\nB"},
        {"role": "user", "content": "T\nD\nHi"},
        {"role": "assistant", "reasoning_content": "ttt", "content": "So.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": id, "content": "Error: no\nsky"},
        {"role": "user", "content": "And?"},
        {"role": "system", "content": "Note."},
    ]
    assert prompts[-1] == as_chat(messages=chat, tools=[WEATHER], enable_thinking=False)
    assert client.messages.count_tokens(**asked).input_tokens == len(prompts[-1])


def test_only_a_leading_billing_header_is_dropped_and_the_cache_then_hits(agent, client, prompts):
    rules = "Rules. " * 40

    def send(system, device="mine", session="1"):
        user = {"user_id": json.dumps({"device_id": device, "session_id": session})}
        return client.messages.create(**BODY | {"max_tokens": 1}, system=system, metadata=user).usage

    first = send(text("x-anthropic-billing-header: cch=1;", rules))
    second = send(text("x-anthropic-billing-header: cch=2;", rules), session="2")
    send(f"x-anthropic-billing-header: cch=3;\n{rules}")
    assert len(set(prompts)) == 1 and "billing" not in prompts[0]
    assert (first.input_tokens, first.cache_read_input_tokens) == (len(prompts[0]), 0)
    assert second.input_tokens + second.cache_read_input_tokens == first.input_tokens > 10 * second.input_tokens
    assert send(text(rules), device="another's").cache_read_input_tokens == 0
    send(text(rules, "x-anthropic-billing-header: kept"))
    assert "billing-header: kept" in prompts[-1]


@pytest.mark.parametrize("kind", ["adaptive", "disabled", "between_tools"])
def test_thinking_is_switched(client, prompts, kind):
    client.messages.create(**BODY | {"max_tokens": 1}, thinking={"type": kind})
    assert prompts[0].endswith("<think>") == (kind == "adaptive")


def test_no_tokens_only_fill_the_cache(client):
    body = BODY | {"system": "Warm. " * 40}
    warmed = answer(client, **body | {"max_tokens": 0})
    assert (warmed.content, warmed.usage.output_tokens, warmed.stop_reason) == ([], 0, "max_tokens")
    assert client.messages.create(**body | {"max_tokens": 1}).usage.cache_read_input_tokens > 200


def test_a_prefill_is_continued_under_a_schema(client, prompts):
    format = {"type": "json_schema", "schema": CITY | {"additionalProperties": False}}
    history = [*HELLO, {"role": "assistant", "content": '{"ci'}]
    message = answer(client, messages=history, output_config={"format": format}, temperature=0)
    assert prompts[0].endswith('[assistant]{"ci')
    assert (json.loads('{"ci' + message.content[0].text), message.stop_reason) == ({"city": "Oslo"}, "end_turn")


def test_the_other_stop_reasons(agent, client):
    stopped = answer(client, **saying(agent, "one STOP", stop_sequences=["STOP"]))
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one ", "stop_sequence", "STOP")
    full = answer(client, system="x" * (CONTEXT - 60), temperature=0)
    assert full.stop_reason == "model_context_window_exceeded"
    assert client.messages.create(**BODY, extra_body={"timeout": 1e-9}).stop_reason == "pause_turn"


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_a_forced_call(client, choice):
    [block] = answer(client, tools=[WEATHER], tool_choice=choice, temperature=0).content
    assert (block.name, block.input) == ("weather", {"city": "Oslo"})


def test_arguments_that_are_cut_are_not_passed_off_as_whole(agent, client):
    fields = saying(agent, "So." + call("weather", {"city": "Oslo"}), tools=[WEATHER], max_tokens=59)
    message = client.messages.create(**BODY, extra_body=fields)
    assert (message.content[1].input, message.stop_reason) == ({"INVALID_JSON": '{"city": "O'}, "max_tokens")


def test_a_deferred_tool_is_offered_once_the_history_loads_it(agent, prompts):
    tools = [WEATHER, {"name": "hidden", "input_schema": {"type": "object"}, "defer_loading": True}]
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "hidden"}]}
    searched = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]}
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER | {"name": "added"}}},
    ]
    for later in ([], [searched, {"role": "user", "content": [found]}], [{"role": "system", "content": changes}]):
        agent.http.post(
            ROUTE, json=BODY | {"messages": HELLO + later, "tools": tools, "max_tokens": 1}
        ).raise_for_status()
    offered = [prompt.partition("[end]")[0] for prompt in prompts]
    assert [[name for name in ("weather", "hidden", "added") if name in each] for each in offered] == [
        ["weather"],
        ["weather", "hidden"],
        ["added"],
    ]


def from_user(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"max_tokens": -1}, "max_tokens is not valid"),
        ({"messages": []}, "messages is not valid"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role is not valid"),
        ({"messages": [{"role": "user", "contnet": "a"}]}, "messages[0].contnet is not a known field"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
        (from_user({"type": "image", "source": {}}), "messages[0].content[0] is an image"),
        (
            from_user({"type": "document", "source": {"type": "base64"}}),
            "messages[0].content[0].source.type is 'base64'",
        ),
        (from_user({"type": "tool_use"}), "messages[0].content[0].type is 'tool_use'"),
        (from_user({"type": "tool_result"}), "messages[0].content[0].tool_use_id is required"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type is 'web_search_20250305'"),
        ({"tools": [WEATHER, WEATHER]}, "tools must each have a name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice names 'other'"),
        ({"thinking": {"type": "enabled", "budget_tokens": -3}}, "thinking.budget_tokens is not valid"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "cat"}}}}, "output_config does not"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management is supported only"),
        ({"stop_sequences": ["a", "b", "c"]}, "stop_sequences lists 3 strings, and the limit is 2"),
        ({"n": 2}, "n is not supported on this route"),
        ({"temprature": 1}, "temprature is not a known field"),
        ({"system": "x" * CONTEXT, "stream": True}, "prompt is too long"),
    ],
)
def test_a_refusal_names_the_field(agent, fields, start):
    assert refusal(agent.http.post(ROUTE, json=BODY | fields)).startswith(start)


def test_a_count_goes_beyond_the_context(client):
    short, long = (client.messages.count_tokens(model=MODEL, messages=HELLO, system="x" * size) for size in (1, 5001))
    assert long.input_tokens - short.input_tokens == 5000


@pytest.mark.parametrize("route", [ROUTE, f"{ROUTE}/count_tokens"])
def test_the_guards_speak_this_protocol(agent, route):
    post = agent.http.post
    refusal(post(route, json=BODY, headers={"Authorization": "", "X-Api-Key": "wrong"}), 401, "authentication_error")
    assert post(
        route, json=BODY | {"max_tokens": 1}, headers={"Authorization": "Bearer old", "X-Api-Key": KEY}
    ).is_success
    refusal(post(route, json=BODY | {"model": "claude"}), 404, "not_found_error")
    refusal(post(f"{route}/batches", json=BODY), 404, "not_found_error")
    refusal(post(route, json=BODY | {"system": "x" * 2**16}), 413, "request_too_large")
    assert "JSON object" in refusal(post(route, content=b"{"))


def test_a_failure_in_a_stream_is_an_error_event(agent, client):
    banned = {"regex": "ab", "bad_words": ["b"], "temperature": 0, "logit_bias": saying(agent, "a")["logit_bias"]}
    with pytest.raises(anthropic.APIStatusError, match="leave no token") as raised:
        list(client.messages.create(**BODY, stream=True, extra_body=banned))
    assert raised.value.body["error"]["type"] == "invalid_request_error"
