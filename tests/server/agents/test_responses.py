"""/v1/responses, through OpenAI's own client and its Agents SDK."""

import asyncio
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from headlong.server.openai_responses.store import ResponseStore, StoredResponse
from tests.server.agents.model import CITY, CONTEXT, OTHER_KEY, call, named_events, saying
from tests.server.harness import HELLO, KEY, MODEL, refusal

ROUTE = "/v1/responses"
BODY = {"model": MODEL, "input": "Hi", "max_output_tokens": 200}
WEATHER = {"type": "function", "name": "weather", "description": "Looks it up.", "parameters": CITY}
THINKING = {"reasoning": {"effort": "low"}, "thinking_token_budget": 4}
NO_THOUGHT = {"reasoning": {"effort": "none"}, "temperature": 0}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def answer(api, **fields):
    """The response. A stream must fit the client's types, add up to its own last event, and equal the whole reply."""
    whole = Response.model_validate(api.http.post(ROUTE, json=BODY | fields).raise_for_status().json())
    events = [*map(EVENT.validate_python, named_events(api.http.post(ROUTE, json=BODY | fields | {"stream": True})))]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    streamed = events[-1].response
    for index, item in enumerate(streamed.output):
        added, *between, done = (event for event in events if getattr(event, "output_index", None) == index)
        assert (added.type, added.item.id, done.item) == ("response.output_item.added", item.id, item)
        assert {event.item_id for event in between} <= {item.id}
        if item.type != "tool_search_call":
            text = item.content[0].text if hasattr(item, "content") else getattr(item, "input", None) or item.arguments
            assert "".join(getattr(event, "delta", "") for event in between) == text

    def summary(response):
        items = [item.model_dump(exclude={"id", "call_id"}) for item in response.output]
        return items, response.usage.model_dump(exclude={"input_tokens_details"})

    assert summary(whole) == summary(streamed)
    return whole


def test_a_text_is_the_chat_routes(agent):
    sampling = {"temperature": 0.8, "top_p": 0.9, "seed": 5, "logit_bias": saying(agent, "a")["logit_bias"]}
    response = answer(agent, instructions="Be brief.", max_output_tokens=12, metadata={"a": "b"}, **sampling)
    chat = agent.chat([{"role": "system", "content": "Be brief."}, *HELLO], max_tokens=12, **sampling)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert (response.output[0].status, response.metadata, response.top_p) == ("incomplete", {"a": "b"}, 0.9)


def test_a_thought_a_text_and_calls_with_and_without_a_namespace(agent, prompts):
    group = {"type": "namespace", "name": "maps", "description": "On places.", "tools": [WEATHER]}
    said = "Wait." + call("weather", {"city": "Oslo"}) + call("maps__weather", {})
    response = answer(agent, **saying(agent, said, tools=[{"type": "web_search"}, WEATHER, group]), **THINKING)
    thought, _, first, second = response.output
    assert (thought.content[0].text, response.output_text, response.status) == ("tttt", "Wait.", "completed")
    assert (first.name, first.namespace, json.loads(first.arguments)) == ("weather", None, {"city": "Oslo"})
    assert (second.name, second.namespace) == ("weather", "maps") and first.call_id != second.call_id
    assert response.usage.output_tokens_details.reasoning_tokens == 4 + len("</think>")
    assert [tool.type for tool in response.tools] == ["function", "namespace"]
    assert "On places." in prompts[0] and "web_search" not in prompts[0]


@pytest.mark.parametrize("way", ["items", "encrypted", "references", "previous"])
def test_every_way_to_send_a_history_makes_the_prompt_of_the_same_chat(agent, prompts, as_chat, way):
    fields = saying(agent, "So." + call("weather", {"city": "Oslo"}), **THINKING)
    create = agent.openai.responses.create
    first = create(
        **BODY, instructions="Old.", tools=[WEATHER], include=["reasoning.encrypted_content"], extra_body=fields
    )
    id = first.output[-1].call_id
    result = {"type": "function_call_output", "call_id": id, "output": [{"type": "input_text", "text": "sunny"}]}
    earlier = {
        "items": [*HELLO, first.output[0].model_dump(exclude={"encrypted_content"}), *first.output[1:]],
        "encrypted": [*HELLO, first.output[0].model_dump(exclude={"content"}), *first.output[1:]],
        "references": [*HELLO, *({"type": "item_reference", "id": item.id} for item in first.output)],
        "previous": [],
    }[way]
    asked = {"model": MODEL, "input": [*earlier, result], "instructions": "New.", "tools": [WEATHER]}
    asked |= {} if earlier else {"previous_response_id": first.id}
    second = create(**asked, max_output_tokens=1)
    calls = [{"id": id, "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
    chat = [
        {"role": "system", "content": "New."},
        *HELLO,
        {"role": "assistant", "reasoning_content": "tttt", "content": "So.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": id, "content": "sunny"},
    ]
    assert prompts[-1] == as_chat(messages=chat, tools=[WEATHER])
    assert agent.openai.responses.input_tokens.count(**asked).input_tokens == len(prompts[-1])
    assert second.usage.input_tokens_details.cached_tokens > 150  # the tools


@pytest.mark.parametrize(
    "format",
    [
        {"type": "grammar", "syntax": "regex", "definition": r'say "\\é"\n'},
        {
            "type": "grammar",
            "syntax": "lark",
            "definition": 'start: "say " WORD LF\nWORD: "\\"\\\\é\\""\n%import common.LF',
        },
    ],
    ids=["regex", "lark"],
)
def test_a_custom_tools_input_is_held_to_its_grammar_and_can_be_sent_back(agent, prompts, format):
    tools = [WEATHER, {"type": "custom", "name": "run", "format": format}]
    response = answer(agent, tools=tools, tool_choice={"type": "custom", "name": "run"}, **NO_THOUGHT)
    [item] = response.output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "run", 'say "\\é"\n')
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "done"}
    agent.openai.responses.create(
        **BODY | {"input": [result], "max_output_tokens": 1}, tools=tools, previous_response_id=response.id
    )
    assert json.dumps({"input": item.input}, ensure_ascii=False) in prompts[-1] and "[tool]done" in prompts[-1]


def test_a_clients_search_loads_deferred_tools(agent, prompts):
    search = {"type": "tool_search", "execution": "client", "parameters": CITY}
    tools = [search, WEATHER | {"defer_loading": True}]
    first = answer(agent, **saying(agent, "So." + call("tool_search", {"city": "Oslo"}), tools=tools))
    _, item = first.output
    assert (item.type, item.arguments) == ("tool_search_call", {"city": "Oslo"}) and "weather" not in prompts[-1]
    found = {"type": "tool_search_output", "call_id": item.call_id, "tools": tools[1:]}
    fields = saying(agent, "So." + call("weather", {}), tools=tools, input=[found], previous_response_id=first.id)
    assert answer(agent, **fields).output[1].name == "weather"


@pytest.mark.parametrize(
    "named", [{"type": "function", "name": "weather", "namespace": "maps"}, {"type": "namespace", "name": "maps"}]
)
def test_allowed_tools_narrow_the_calls_and_not_the_prompt(agent, prompts, named):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [named, named]}
    tools = [
        WEATHER | {"name": "another"},
        {"type": "namespace", "name": "maps", "description": "", "tools": [WEATHER]},
    ]
    [item] = answer(agent, tools=tools, tool_choice=choice, parallel_tool_calls=False, **NO_THOUGHT).output
    assert item.name == "weather" and "another" in prompts[0]


def test_structured_text_is_parsed_by_the_client(agent):
    class Flag(pydantic.BaseModel):
        on: bool

    with agent.openai.responses.stream(**BODY, text_format=Flag, extra_body=THINKING | {"seed": 1}) as stream:
        response = stream.get_final_response()
    assert isinstance(response.output_parsed, Flag) and response.output[0].type == "reasoning"


def test_logprobs_are_those_of_the_text(agent):
    fields = saying(agent, "Sé" + call("weather", {}), tools=[WEATHER], top_logprobs=2, speculate="off", **THINKING)
    entries = answer(agent, **fields).output[1].content[0].logprobs
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "Sé"
    chat = agent.chat(extra_body=fields | {"max_tokens": 14, "logprobs": True}).choices[0].logprobs.content
    assert [entry.model_dump() for entry in entries[:2]] == [entry.model_dump() for entry in chat[12:]]


def test_truncation_drops_the_oldest_turns_whole(agent, prompts):
    turns = [{"role": role, "content": f"{role}{n} " + "x" * 100} for n in range(9) for role in ("user", "assistant")]
    body = BODY | {"input": [*turns, *HELLO], "instructions": "Kept.", "max_output_tokens": 1}
    assert refusal(agent.http.post(ROUTE, json=body))["code"] == "context_length_exceeded"
    agent.http.post(ROUTE, json=body | {"truncation": "auto"}).raise_for_status()
    assert prompts[0].startswith("[system]Kept.[end][user]user") and CONTEXT - 250 < len(prompts[0]) < CONTEXT


def test_a_stored_response_is_its_keys_alone_until_it_is_deleted(agent):
    own, other = agent.openai.responses, agent.openai.with_options(api_key=OTHER_KEY).responses
    short = BODY | {"max_output_tokens": 1}
    first, unstored = own.create(**BODY, extra_body=saying(agent, "First.")), own.create(**short, store=False)
    second = own.create(**short, previous_response_id=first.id)
    assert own.retrieve(first.id) == first

    def assert_unknown(responses, response):
        for method in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                method(response.id)
        with pytest.raises(openai.BadRequestError, match="not stored") as raised:
            responses.create(**short, previous_response_id=response.id)
        assert raised.value.code == "previous_response_not_found"

    assert_unknown(other, first)
    with pytest.raises(openai.BadRequestError, match="not stored"):
        other.create(**short | {"input": [{"id": first.output[0].id}]})
    assert_unknown(own, unstored)
    own.delete(first.id)
    assert_unknown(own, first)
    assert own.create(**short, previous_response_id=second.id).usage.input_tokens > second.usage.input_tokens


def test_references_count_against_the_limit_on_a_body(agent):
    item = agent.openai.responses.create(**BODY, extra_body=saying(agent, "x" * 100)).output[0]
    error = refusal(agent.http.post(ROUTE, json=BODY | {"input": [{"id": item.id}] * 500}))
    assert error["param"] == "input" and "--max-body-bytes" in error["message"]


def test_a_full_store_takes_from_the_key_that_holds_most():
    each = StoredResponse(b"x" * 1000, [], [])
    store = ResponseStore(4 * each.size)
    assert all(store.put(key, id, each) for key, id in [(0, "small"), (1, "a"), (1, "b"), (1, "c")])
    store.get(1, "a")
    assert store.put(1, "d", each) and not store.put(1, "huge", StoredResponse(b"x" * 5000, [], []))
    assert store.get(0, "small") and [id for id in "abcd" if store.get(1, id)] == ["a", "c", "d"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"role": "wizard", "content": "a"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call", "call_id": "1", "name": "f"}]}, "input[0].arguments"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input[0].type"),
        ({"input": [{"type": "reasoning", "encrypted_content": "headlong.!"}]}, "input[0].encrypted_content"),
        ({"input": "x" * CONTEXT, "stream": True}, "input"),
        ({"tools": [WEATHER | {"type": "fucntion"}]}, "tools[0].type"),
        ({"tools": [{"type": "mcp"}, {"type": "function", "name": "f", "paramters": {}}]}, "tools[1].paramters"),
        ({"tools": [{"type": "mcp"}, WEATHER | {"name": "a b"}]}, "tools[1].name"),
        (
            {
                "tools": [
                    {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "regex", "definition": "("}}
                ]
            },
            "tools",
        ),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"const": "x" * 2**13}}}}, "text"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
)
def test_a_refusal_names_the_field(agent, fields, param):
    assert refusal(agent.http.post(ROUTE, json=BODY | fields))["param"] == param


def test_a_failure_in_a_stream_ends_it_with_a_failed_response(agent):
    banned = {"regex": "ab", "bad_words": ["b"], "temperature": 0, "logit_bias": saying(agent, "a")["logit_bias"]}
    last = EVENT.validate_python(named_events(agent.http.post(ROUTE, json=BODY | banned | {"stream": True}))[-1])
    assert (last.type, last.response.error.code) == ("response.failed", "invalid_prompt")
    refusal(agent.http.get(f"{ROUTE}/{last.response.id}"), 404)


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_finishes_a_loop(agent, prompts, monkeypatch, streams):
    """The first call is forced, and the answer is scripted."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    @agents.function_tool
    def light(on: bool) -> str:
        """Switches the light."""
        return "The light has been switched."

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{agent.url}/v1", api_key=KEY, http_client=http) as client:
            settings = agents.ModelSettings(tool_choice="light", extra_body=saying(agent, "Done."))
            helper = agents.Agent(
                "Helper", tools=[light], model=agents.OpenAIResponsesModel(MODEL, client), model_settings=settings
            )
            config = agents.RunConfig(tracing_disabled=True)
            if not streams:
                return await agents.Runner.run(helper, "Hi", run_config=config)
            result = agents.Runner.run_streamed(helper, "Hi", run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output == "Done."
    assert len(prompts) == 2 and "[tool]The light has been switched." in prompts[1]
