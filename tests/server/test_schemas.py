"""Schemas and prefilled answers over HTTP."""

import json

import pytest

from tests.schema_samples import ENFORCED, closed, fits
from tests.server.harness import CHAT, HELLO, events, refusal

ORDER = closed(
    ["pet", "id", "email", "tags"],
    pet={"oneOf": ENFORCED["tagged union"]["oneOf"]},
    id=ENFORCED["UUID4"],
    email=ENFORCED["look-ahead"] | {"maxLength": 9},
    tags={"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 3},
) | {"$defs": ENFORCED["tagged union"]["$defs"]}
BROKEN = closed("n", n={"const": 4, "not": {"multipleOf": 2}})  # which only the finished value shows
TOWN = closed(["town"], town={"type": "string", "maxLength": 12})
CAPITAL = {"role": "user", "content": "Name Portugal's capital, in JSON."}


def response_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}}


def tool(schema, strict=True):
    function = {"name": "f", "parameters": schema, "strict": strict}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "f"}


def choice(api, start=None, **fields):
    messages = [CAPITAL, {"role": "assistant", "content": start}] if start else HELLO
    reply = api.post(CHAT, messages=messages, max_tokens=120, temperature=0, **fields)
    return reply.raise_for_status().json()["choices"][0]


def arguments(choice):
    [call] = choice["message"]["tool_calls"]
    return call["function"]["arguments"]


def test_a_schema_that_llguidance_would_refuse_is_kept_everywhere(api):
    assert fits(ORDER, choice(api, **response_format(ORDER))["message"]["content"])
    assert fits(ORDER, arguments(choice(api, **tool(ORDER))))


@pytest.mark.parametrize("fields", [response_format(BROKEN), tool(BROKEN)], ids=["content", "call"])
def test_a_value_that_breaks_its_schema_is_no_success(api, fields):
    whole = api.post(CHAT, max_tokens=60, temperature=0, **fields)
    assert whole.status_code == 400 and "breaks its schema (not) at $.n" in whole.json()["error"]["message"]
    *chunks, last = events(api.post(CHAT, max_tokens=60, temperature=0, stream=True, **fields))
    assert last == whole.json() and not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


def test_tgis_grammar_is_checked_too(api):
    parameters = {"grammar": {"type": "json", "value": BROKEN}, "max_new_tokens": 60}
    reply = api.http.post("/generate", json={"inputs": "a", "parameters": parameters})
    assert reply.status_code == 422 and "breaks its schema" in reply.json()["error"]


def test_only_a_strict_tool_needs_a_schema_that_can_be_kept(api):
    assert json.loads(arguments(choice(api, **tool(BROKEN, strict=False)))) == {"n": 4}
    dangling = closed("n", n={"const": 4}, other={"$ref": "#/$defs/gone"})
    assert json.loads(arguments(choice(api, **tool(dangling, strict=False))))["n"] == 4
    error = refusal(api.post(CHAT, **tool(dangling)))
    assert error["param"] == "tools" and "#/$defs/gone" in error["message"]


@pytest.mark.parametrize("start", ['{"town": "Li', '{\n  "town": "Li', '<think>Hm.</think>\n\n{"town": "Li'])
def test_a_schema_goes_on_from_the_last_message(api, start):
    whole = start + choice(api, start, **response_format(TOWN))["message"]["content"]
    assert fits(TOWN, whole.removeprefix("<think>Hm.</think>"))


@pytest.mark.parametrize("start", ['<tool_call>\n{"name":"f",\n "arguments": {\n  "town": "Li', "I will look."])
def test_a_required_call_goes_on_from_the_last_message(api, start):
    found = choice(api, start, **tool(TOWN))
    assert found["finish_reason"] == "tool_calls" and fits(TOWN, arguments(found))


def test_a_last_message_may_only_lead_up_to_the_answer(api):
    assert choice(api, "The answer is", choices=["yes", "no"])["message"]["content"] in ("yes", "no")
    assert fits(TOWN, choice(api, "```json\n", **response_format(TOWN))["message"]["content"])


def test_a_last_message_that_cannot_begin_the_answer_is_refused(api):
    error = refusal(api.post(CHAT, messages=[CAPITAL, {"role": "assistant", "content": "[1"}], **response_format(TOWN)))
    assert error["param"] == "messages" and "none starts with '[1'" in error["message"]
