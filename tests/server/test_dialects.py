"""Bodies as the clients of OpenAI and of other servers send them."""

import pytest

from headlong.server.openai import dialects
from tests.server.harness import CHAT, COMPLETIONS, HELLO, events, refusal
from tests.server.tgi.clients import body as tgi_body

ROUTES = pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
SAMPLED = {"temperature": 1, "seed": 1, "max_tokens": 8}
SCHEMA = {"enum": ["left", "right"]}
HARMLESS = {
    "openai": {
        "store": True,
        "verbosity": "low",
        "service_tier": "flex",
        "metadata": {"run": "7"},
        "prompt_cache_key": "k",
        "prompt_cache_retention": "24h",
        "modalities": ["text"],
        "stream_options": {"include_usage": True, "include_obfuscation": True},
    },
    "blanks": {"stop": "", "grammar": "", "logit_bias": [], "response_format": {}, "logprobs": False},
    "blank stops": {"stop": ["", ""], "n": 1.0},
    "llama.cpp": {
        "cache_prompt": True,
        "n_predict": -1,
        "id_slot": -1,
        "n_keep": 0,
        "n_probs": 0,
        "min_keep": 0,
        "mirostat": 0,
        "mirostat_tau": 5,
        "mirostat_eta": 0.1,
        "dry_multiplier": 0.0,
        "dry_base": 1.75,
        "dynatemp_range": 0,
        "xtc_probability": 0,
        "xtc_threshold": 0.1,
        "repeat_penalty": 1,
        "repeat_last_n": 64,
        "timings_per_token": True,
        "reasoning_format": "auto",
    },
    "vllm": {"request_id": "r", "priority": 0, "spaces_between_special_tokens": False, "guided_decoding_backend": "x"},
    "ollama": {"keep_alive": "5m", "format": "", "options": {"num_ctx": 8192, "mirostat": 0}},
    "openrouter": {"provider": {"sort": "price"}, "models": ["a"], "usage": {"include": True}, "top_a": 0},
    "groq": {"reasoning_format": "parsed", "reasoning_effort": "default"},
    "webui": {"ban_eos_token": False, "custom_token_bans": "", "grammar_string": "", "tfs": 1, "smoothing_factor": 0},
    "apps": {"user_id": "u", "session_id": "s", "max_retries": 2, "extra_body": {}, "mode": "instruct", "ttl": 60},
}


def choices(api, route, **fields):
    response = api.post(route, **SAMPLED | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


@ROUTES
@pytest.mark.parametrize("client", HARMLESS)
def test_hints_and_neutral_values_change_nothing(tiny_api, route, client):
    assert choices(tiny_api, route, **HARMLESS[client]) == choices(tiny_api, route)


@ROUTES
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *(({name: 3}, {"max_tokens": 3}) for name in dialects.TOKEN_LIMITS[1:]),
        ({"max_tokens": -1, "n_predict": 3.0}, {"max_tokens": 3}),
        ({"repeat_penalty": 0.01, "repeat_last_n": -1}, {"repetition_penalty": 0.01}),
        ({"stop_sequences": ["", "e"], "no_stop_trim": True}, {"stop": "e", "include_stop_str_in_output": True}),
        ({"seed": None, "random_seed": 2}, {"seed": 2}),
        ({"seed": None, "sampling_seed": 2}, {"seed": 2}),
        ({"grammar_string": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
        ({"n_cmpl": 2}, {"n": 2}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"logit_bias": [[421, 100], [422, False]]}, {"logit_bias": {"421": 100}}),
        ({"ebnf": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
        ({"options": {"num_predict": 2, "top_k": 1}}, {"max_tokens": 2, "top_k": 1}),
        ({"format": SCHEMA}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_another_name_means_what_ours_does(tiny_api, route, theirs, ours):
    base = {"logit_bias": {"314": 2}, "prompt" if route == COMPLETIONS else "user": " is is"}
    expected = choices(tiny_api, route, **base | ours)
    assert choices(tiny_api, route, **base | theirs) == expected != choices(tiny_api, route, **base)


@ROUTES
def test_max_tokens_of_minus_one_is_the_rest_of_the_context(tiny_api, route):
    assert tiny_api.post(route, max_tokens=-1, ignore_eos=True).json()["usage"]["total_tokens"] == 256


def test_a_seed_of_minus_one_is_drawn_anew(tiny_api):
    assert choices(tiny_api, COMPLETIONS, seed=-1) != choices(tiny_api, COMPLETIONS, seed=-1)


@ROUTES
@pytest.mark.parametrize(
    ("param", "fields", "advice"),
    [
        ("dry_multiplier", {"dry_multiplier": 0.8}, "only as 0; use repetition_penalty"),
        ("mirostat", {"options": {"mirostat": 2}}, "only as 0"),
        ("repeat_last_n", {"repeat_penalty": 1.1, "repeat_last_n": 64}, "only as -1"),
        ("prompt_embeds", {"prompt_embeds": "AA=="}, "use prompt_embedding_table"),
        ("banned_strings", {"banned_strings": ["a"]}, "use bad_words"),
        ("sampling_params", {"sampling_params": {"top_k": 1}}, "top of the body"),
        ("system", {"system": "Be brief"}, "system message"),
        ("extra_body", {"extra_body": {"top_k": 1}}, "top of the body"),
        ("random_seed", {"seed": 1, "random_seed": 2}, "differs from the seed"),
        ("maxTokens", {"maxTokens": 1}, "did you mean max_tokens?"),
        ("cache_slat", {"cache_slat": "s"}, "did you mean cache_salt?"),
        ("response_format.shema", {"response_format": {"type": "json_object", "shema": {}}}, "did you mean schema?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_the_result_is_refused_with_advice(tiny_api, route, param, fields, advice):
    error = refusal(tiny_api.post(route, **fields))
    assert (error["param"], advice in error["message"]) == (param, True), error


def test_unknown_fields_are_logged_once_on_every_route(tiny_api, caplog, monkeypatch):
    monkeypatch.setattr("headlong.inputs.text.fields._logged", set())
    for _ in range(2):
        events(tiny_api.post(CHAT, stream=True, colour="secret", stream_options={"pace": 1}, store=True))
        assert tiny_api.http.post("/generate", json=tgi_body("Hi", flavour=1) | {"stream": False}).status_code == 200
        assert tiny_api.http.post("/vertex", json={"instances": [tgi_body("Hi")], "labels": {}}).status_code == 200
        assert tiny_api.post("/chat_tokenize", messages=HELLO, prompt=None, shade=1).status_code == 200
    assert [record.args[0] for record in caplog.records if record.name == "headlong.inputs.text.fields"] == [
        "stream_options.pace",
        "colour",
        "flavour",
        "labels",
        "shade",
    ]


def test_tgi_follows_the_same_rules(tiny_api):
    def generate(beside=None, **parameters):
        return tiny_api.http.post("/generate", json={"inputs": "Hi", "parameters": parameters} | (beside or {})).json()

    neutral = {"stop": [""], "min_p": 0, "num_return_sequences": 1, "ignore_eos": False, "use_cache": True}
    assert generate({"options": {"wait_for_model": True}}, max_tokens=2, **neutral) == generate(max_new_tokens=2)
    assert "did you mean max_new_tokens?" in generate(max_new_token=2)["error"]
    assert "`min_p` is supported only as 0.0; use /v1/completions" in generate(min_p=0.1)["error"]
    assert "`temperature` is not supported; put it in parameters" in generate({"temperature": 0.5})["error"]


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_prediction_is_a_draft(api, in_parts):
    fields = {"max_tokens": 24, "logprobs": True, "messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    [plain] = api.chat(**fields, extra_body={"speculate": "off"}).choices
    text = plain.message.content
    content = [{"type": "text", "text": part} for part in (text[:9], text[9:])] if in_parts else text
    [drafted] = api.chat(**fields, user=f"{in_parts}", prediction={"type": "content", "content": content}).choices
    assert drafted.message.content == text
    assert sum(hasattr(token, "drafted") for token in drafted.logprobs.content) >= 8
