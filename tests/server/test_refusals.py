import threading

import httpx
import openai
import pytest

from headlong.server.options import ServerOptions
from tests.server.harness import CHAT, COMPLETIONS, KEY, MODEL, refusal

MAX_BODY_BYTES, MAX_PROMPTS = ServerOptions.max_body_bytes, ServerOptions.max_prompts
BROKEN_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": "("}}}
BAD_ANYWHERE = [
    ("temprature", 1),
    ("mirostat", 2),
    ("lora", "/some/path"),
    ("prompt_embedding_table", "/some/path"),
    ("logits_processor", "os.system"),
    ("apply_batched_logits_processor", True),
    ("return_context_logits", True),
    ("return_generation_logits", True),
    ("prompt_embedding_table", [[0.5]]),
    ("position_ids", [0]),
    ("input_token_extra_ids", [0]),
    ("client_id", "x" * 257),
    ("prompt_logprobs", 21),
    ("truncate_prompt_tokens", 0),
    ("use_beam_search", 1),
    ("n", 0),
    ("n", True),
    ("best_of", 0),
    ("beam_width", 129),
    ("early_stopping", "always"),
    ("repetition_penalty", 0),
    ("frequency_penalty", "0"),
    ("logit_bias", {"49152": 1}),
    ("logit_bias", {"Paris": 1}),
    ("embedding_bias", [0.5]),
    ("json_schema", {"type": "wizard"}),
    ("regex", "("),
    ("grammar", "start: nothing"),
    ("choices", []),
    ("timeout", 0),
    ("suffix", "end"),
    ("tool_choice", "required"),
    ("response_format", {"type": "json_schema", "json_schema": {"name": "a", "schema": BROKEN_SCHEMA}}),
    ("response_format", {"type": "regex", "value": "("}),
    ("guided_json", BROKEN_SCHEMA),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}),
    ("service_tier", 1),
    ("n_predict", 0),
    ("prediction", "text"),
    ("cache_salt", 1),
    ("model", 7),
    ("user", 7),
    ("temperature", "hot"),
    ("temperature", -1),
    ("temperature", 10**400),
    ("top_p", -1),
    ("max_tokens", -2),
    ("max_tokens", 1.5),
    ("seed", 2**64),
    ("seed", -(2**63) - 1),
    ("stop", [1]),
    ("stop_token_ids", [49152]),
    ("priority", 2),
    ("stream_options", []),
]
BAD_PROMPTS = [None, "", [], [[]], [49152], [-1], [True], [1.5], [1, "a"], ["a", 1], ["a", {"prompt": "a"}], 7, {}]
BAD_MESSAGES = [
    None,
    "Hi",
    [],
    ["Hi"],
    [{"role": "user"}],
    [{"role": "wizard", "content": "Hi"}],
    [{"role": [], "content": "Hi"}],
    [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
    [{"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}],
]
BAD_FIELDS = [
    *((route, *case) for route in (COMPLETIONS, CHAT) for case in BAD_ANYWHERE),
    *((COMPLETIONS, "prompt", prompt) for prompt in [*BAD_PROMPTS, ["a"] * (MAX_PROMPTS + 1)]),
    (COMPLETIONS, "logprobs", True),
    (COMPLETIONS, "logprobs", 21),
    (COMPLETIONS, "messages", []),
    (COMPLETIONS, "max_tokens", 0),
    (COMPLETIONS, "tools", [{"type": "function", "function": {"name": "f"}}]),
    (CHAT, "chat_template", "{{ 1 }}"),
    (CHAT, "chat_template_kwargs", {"messages": []}),
    *((CHAT, "messages", messages) for messages in BAD_MESSAGES),
    (CHAT, "logprobs", 1),
    (CHAT, "top_logprobs", 1),
    (CHAT, "top_logprobs", 21),
    (CHAT, "max_completion_tokens", 0),
    (CHAT, "prompt", "Hi"),
]


@pytest.mark.parametrize(("route", "field", "value"), BAD_FIELDS, ids=lambda value: str(value)[:24])
def test_a_bad_field_is_named_before_any_stream_starts(api, route, field, value):
    for stream in (False, True):
        error = refusal(api.post(route, stream=stream, **{field: value}))
        assert (error["param"], error["type"]) == (field, "invalid_request_error")
        assert error["message"].startswith(field)


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("response_format.type", {"response_format": {"type": "poem"}}),
        ("response_format.value", {"response_format": {"type": "text", "value": "a"}}),
        ("response_format.json_schema.schema", {"response_format": {"type": "json_schema", "json_schema": {}}}),
        ("structured_outputs", {"structured_outputs": {"structural_tag": "a"}}),
        ("response_format.triggers", {"response_format": {"type": "json_object", "triggers": ["a"]}}),
        ("response_format.schema", {"response_format": {"type": "structural_tag", "schema": {}}}),
        ("response_format", {"regex": "a", "response_format": {"type": "json_object"}}),
        ("use_beam_search", {"use_beam_search": False, "beam_width": 2}),
        ("continue_final_message", {"continue_final_message": True, "add_generation_prompt": True}),
        ("stop_token_ids", {"stop_token_ids": [49152], "min_tokens": 2}),
    ],
)
def test_inner_fields_and_combinations(api, param, fields):
    assert refusal(api.post(CHAT, **fields))["param"] == param


def test_refusals_leave_a_running_stream_alone(api):
    """https://github.com/vllm-project/vllm/pull/16529"""
    with api.bystander():
        for prompt in ([49152], [-1], []):
            refusal(api.post(COMPLETIONS, prompt=prompt))
        for fields in ({"logit_bias": {"49152": 1}}, {"stop_token_ids": [49152]}, {"guided_json": BROKEN_SCHEMA}):
            refusal(api.post(COMPLETIONS, **fields))


def test_stream_options_are_checked_too(api):
    assert (
        refusal(api.post(CHAT, stream=True, stream_options={"includeUsage": True}))["param"]
        == "stream_options.includeUsage"
    )


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_neutral_values_and_metadata_change_nothing(api, route):
    neutral = {"n": 1, "best_of": 1, "presence_penalty": 0, "frequency_penalty": 0.0, "echo": False, "logit_bias": {}}
    neutral |= {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "someone"}
    neutral |= dict.fromkeys(["model", "top_p", "stop", "seed", "stream", "stream_options", "logprobs", "suffix"])
    assert api.post(route, **neutral).json()["choices"] == api.post(route).json()["choices"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', rb'{"prompt": "\ud800"}', b'{"top_p": NaN}', b'{"a":' * 100_000],
    ids=lambda body: repr(body[:24]),
)
def test_broken_json(api, body):
    assert "body" in refusal(api.http.post(COMPLETIONS, content=body))["message"]


def test_the_limit_on_bodies_holds_with_and_without_a_declared_length(api):
    largest = b'{"prompt": "a", "max_tokens": 1}'.ljust(MAX_BODY_BYTES)
    assert api.http.post(COMPLETIONS, content=largest).status_code == 200
    for content in (largest + b" ", iter([largest, b" "])):
        assert str(MAX_BODY_BYTES) in refusal(api.http.post(COMPLETIONS, content=content), 413)["message"]


def test_models(api):
    [model] = api.openai.models.list()
    assert (model.id, model.object) == (MODEL, "model")
    assert api.openai.models.retrieve(MODEL) == model
    for call in (lambda: api.openai.models.retrieve("nope"), lambda: api.chat(model="nope")):
        with pytest.raises(openai.NotFoundError, match="nope") as caught:
            call()
        assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_unknown_routes_and_methods(api):
    assert refusal(api.http.get("/v1/nope"), 404)["message"] == "Not Found"
    assert refusal(api.http.get(CHAT), 405)["message"] == "Method Not Allowed"


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer wrong", f"Bearer {KEY}x", f"Basic {KEY}", b"Bearer \xe9"])
def test_the_key_guards_all_but_health(api, header):
    headers = {"Authorization": header} if header else {}
    with httpx.Client(base_url=api.url, headers=headers, trust_env=False, verify=False) as stranger:
        assert refusal(stranger.get("/v1/models"), 401)["code"] == "invalid_api_key"
        assert refusal(stranger.post(COMPLETIONS, json={"prompt": "a"}), 401)["code"] == "invalid_api_key"
        assert stranger.get("/health").status_code == 200


def test_many_unknown_fields_are_checked_off_the_event_loop(tiny_api, monkeypatch):
    threads = set()
    monkeypatch.setattr("headlong.server.body.log_once", lambda _: threads.add(threading.current_thread().name))
    assert tiny_api.post(CHAT, **{f"unknown_{number}": 1 for number in range(20)}).status_code == 200
    assert threads and all(name.startswith("asyncio_") for name in threads)
