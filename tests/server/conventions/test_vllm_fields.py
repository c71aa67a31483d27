"""vLLM's fields of completions and chat."""

import re

import pytest

from tests.server.harness import CHAT, COMPLETIONS, HELLO, events, refusal

ROUTES = pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
SEVEN = {"begin": "<f>", "schema": {"const": 7}, "end": "</f>"}


def text_of(choice):
    return choice["text"] if "text" in choice else choice["message"]["content"]


def choice_of(api, route, **fields):
    response = api.post(route, **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


@ROUTES
def test_token_ids_come_whole_and_streamed(coder, route):
    fields = {"return_token_ids": True, "n": 2, "temperature": 1, "seed": 1, "max_tokens": 9, "stop": "never"}
    tokenizer, whole = coder.llm.get_tokenizer(), coder.post(route, **fields).json()
    prompt = tokenizer.encode_chat(HELLO) if route == CHAT else tokenizer.encode("The capital of France is")
    chunks = events(coder.post(route, stream=True, **fields))
    for index, choice in enumerate(whole["choices"]):
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == index]
        assert [id for part in parts for id in part.get("token_ids", [])] == choice["token_ids"]
        assert len(choice["token_ids"]) == 9 and tokenizer.decode(choice["token_ids"]) == text_of(choice)
        holders = [whole, *chunks] if route == CHAT else [choice, *parts]
        assert [each.get("prompt_token_ids") for each in holders] == [prompt] * 2 + [None] * (len(holders) - 2)
    assert "token_ids" not in coder.post(route).text


def test_logprobs_can_name_tokens_by_id(coder):
    fields = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    choice = choice_of(coder, COMPLETIONS, logprobs=2, echo=True, **fields)
    names = [f"token_id:{id}" for id in choice["prompt_token_ids"] + choice["token_ids"]]
    assert choice["logprobs"]["tokens"] == names
    assert all(name in top for name, top in zip(names[1:], choice["logprobs"]["top_logprobs"][1:], strict=True))
    choice = choice_of(coder, CHAT, logprobs=True, top_logprobs=1, **fields)
    for entry, id in zip(choice["logprobs"]["content"], choice["token_ids"], strict=True):
        assert entry["token"] == entry["top_logprobs"][0]["token"] == f"token_id:{id}"


@ROUTES
def test_stop_reason_says_what_matched(coder, route):
    [a] = coder.llm.get_tokenizer().encode("a", add_special_tokens=False)
    for fields, reason in (({"stop": "aa"}, "aa"), ({"stop_token_ids": [a]}, a), ({}, None)):
        fields |= {"allowed_token_ids": [a]}
        assert choice_of(coder, route, **fields)["stop_reason"] == reason
        assert events(coder.post(route, stream=True, **fields))[-1]["choices"][0]["stop_reason"] == reason


@ROUTES
def test_only_allowed_tokens_are_sampled(coder, route):
    choice = choice_of(
        coder, route, allowed_token_ids=[5, 9], temperature=50, seed=0, max_tokens=30, return_token_ids=True
    )
    assert set(choice["token_ids"]) == {5, 9}
    assert refusal(coder.post(route, allowed_token_ids=[]))["param"] == "allowed_token_ids"


@ROUTES
def test_a_structural_tag_holds_what_follows_its_trigger(coder, route):
    [opener] = coder.llm.get_tokenizer().encode("<", add_special_tokens=False)
    tag = {"type": "structural_tag", "structures": [SEVEN], "triggers": ["<"]}
    for fields in ({"response_format": tag}, {"structured_outputs": {"structural_tag": tag}}, {"structural_tag": tag}):
        assert text_of(choice_of(coder, route, logit_bias={opener: 99}, max_tokens=16, **fields)) == "<f>7</f>" * 2
    error = refusal(coder.post(route, response_format=tag | {"triggers": ["["]}))
    assert error["param"] == "response_format" and "triggers" in error["message"]


def test_an_empty_model_is_the_served_one(coder):
    assert coder.post(COMPLETIONS, model="").json()["model"] == coder.model


def test_a_thought_can_be_left_out(coder):
    thinks = {"messages": [*HELLO, {"role": "assistant", "content": "<think>"}], "thinking_token_budget": 3}
    thinks |= {"regex": "ok", "max_tokens": 30}
    shown, hidden = (choice_of(coder, CHAT, include_reasoning=flag, **thinks)["message"] for flag in (True, False))
    assert shown["reasoning"] and hidden == {"role": "assistant", "content": shown["content"], "refusal": None}


def test_documents_go_to_the_template(coder):
    assert re.search("documents.*leaves out", refusal(coder.post(CHAT, documents=[{"text": "a"}]))["message"])
