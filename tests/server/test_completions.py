import itertools

import pytest
from openai.types import Completion

from tests.server.harness import COMPLETIONS, FRANCE, MODEL, events, refusal


def text(completion):
    return completion.choices[0].text


def test_a_completion_has_openais_shape(api):
    body = api.post(COMPLETIONS).json()
    Completion.model_validate(body)
    assert (body["object"], body["model"], body["id"][:5]) == ("text_completion", MODEL, "cmpl-")
    [choice] = body["choices"]
    assert choice.pop("text").startswith(" Paris")
    assert choice == {"index": 0, "logprobs": None, "finish_reason": "length", "stop_reason": None}
    assert body["usage"] == {
        "prompt_tokens": 5,
        "completion_tokens": 4,
        "total_tokens": 9,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_a_stream_joins_to_the_whole(api):
    whole = api.post(COMPLETIONS).json()
    *chunks, last = events(api.post(COMPLETIONS, stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["choices"][0]["text"]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    assert (last["choices"], last["usage"]) == ([], whole["usage"])


def test_a_stream_has_no_usage_unless_asked(api):
    assert {"usage" in chunk for chunk in events(api.post(COMPLETIONS, stream=True))} == {False}
    chunks = events(api.post(COMPLETIONS, stream=True, logprobs=0, stream_options={"continuous_usage_stats": True}))
    counts = itertools.accumulate(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks)
    assert [chunk["usage"]["total_tokens"] for chunk in chunks] == [5 + count for count in counts]


def test_every_form_of_prompt(api):
    prompts = [FRANCE, "Once upon a time"]
    ids = [api.llm.get_tokenizer().encode(prompt) for prompt in prompts]
    expected = [text(api.complete(prompt)) for prompt in prompts]
    assert text(api.complete(ids[0])) == expected[0]
    for batch in (prompts, ids):
        completion = api.complete(batch)
        assert [(choice.index, choice.text) for choice in completion.choices] == list(enumerate(expected))
        assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (sum(map(len, ids)), 8)
    streamed = ["", ""]
    for chunk in api.complete(prompts, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_choices_keep_their_order_when_a_later_one_ends_first(api):
    choices = api.complete(["Once upon a time", FRANCE], stop=" Paris").choices
    assert [(choice.index, choice.finish_reason) for choice in choices] == [(0, "length"), (1, "stop")]


def test_logprobs(api):
    choice = api.complete(logprobs=2).choices[0]
    logprobs = choice.logprobs
    assert "".join(logprobs.tokens) == choice.text
    assert logprobs.text_offset == list(itertools.accumulate(map(len, logprobs.tokens[:-1]), initial=0))
    for token, logprob, top in zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
        assert len(top) == 2
        assert top[token] == logprob == max(top.values()) < 0

    pieces = [chunk.choices[0].logprobs.to_dict() for chunk in api.complete(logprobs=2, stream=True)]
    assert {key: [value for piece in pieces for value in piece[key]] for key in pieces[0]} == logprobs.to_dict()


def test_parts_of_characters_keep_distinct_names(api):
    choice = api.complete("a 🦒, b 🦒, c 🦒, d 🦒, e", logprobs=5, max_tokens=3).choices[0]
    assert choice.text == " 🦒"
    assert choice.logprobs.tokens[0] == r"bytes:\x20\xf0\x9f"
    assert choice.logprobs.text_offset == [0, 1, 1]
    assert [len(top) for top in choice.logprobs.top_logprobs] == [5, 5, 5]


def test_a_negative_seed_is_its_unsigned_twin(api):
    texts = [text(api.complete(temperature=2, seed=seed)) for seed in (-2, 2**64 - 2, -(2**63))]
    assert texts[0] == texts[1] != texts[2]


def test_the_start_of_a_stop_string_does_not_leak(api):
    """https://github.com/vllm-project/vllm/issues/3574"""
    chunks = list(api.complete(" ha" * 8, logit_bias={"421": 100}, stop=[" ha ha ha"], stream=True))
    assert [(text(chunk), chunk.choices[0].finish_reason) for chunk in chunks] == [("", "stop")]


def test_a_stop_string_cannot_start_in_the_prompt(api):
    assert api.complete(stop=" is Paris").choices == api.complete().choices


def test_extra_fields_reach_the_engine(api):
    assert text(api.complete(temperature=5, extra_body={"top_k": 1, "timeout": 100})) == text(api.complete())
    stop = {"stop_token_ids": api.llm.get_tokenizer().encode(" Paris"), "include_stop_str_in_output": True}
    assert text(api.complete(extra_body=stop)) == " Paris"


def test_usage_counts_cached_tokens(api):
    prompt = list(range(1000, 1001 + api.llm.info.limits.page_size))
    cached = [api.complete(prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens for _ in range(2)]
    assert cached == [0, len(prompt) - 1]


def test_max_tokens_defaults_to_16(tiny_api):
    assert tiny_api.complete(max_tokens=None, extra_body={"ignore_eos": True}).usage.completion_tokens == 16


@pytest.mark.parametrize(("length", "max_tokens", "generated"), [(255, None, 1), (250, 50, 6)])
@pytest.mark.parametrize("draft", [None, [260] * 8])
def test_output_ends_at_the_edge_of_the_context(tiny_api, length, max_tokens, generated, draft):
    """https://github.com/vllm-project/vllm/pull/36789"""
    fields = {"ignore_eos": True, "logit_bias": {"260": 100}, "draft_tokens": draft}
    completion = tiny_api.complete([260] * length, max_tokens=max_tokens, extra_body=fields)
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (generated, "length")


@pytest.mark.parametrize("length", [256, 257, 300])
def test_a_prompt_that_can_never_fit_is_refused(tiny_api, length):
    """https://github.com/vllm-project/vllm/issues/35541"""
    error = refusal(tiny_api.post(COMPLETIONS, prompt=[260] * length, max_tokens=None))
    assert error["param"] == "prompt"
    assert f"{length} tokens" in error["message"] and "max_model_len=256" in error["message"]
    assert tiny_api.post(COMPLETIONS).status_code == 200


@pytest.mark.parametrize("length", [15, 16, 17, 32, 33])
def test_a_prompt_scores_the_same_from_a_warm_cache(api, length):
    """https://github.com/vllm-project/vllm/issues/8268"""
    prompt = list(range(2000, 2000 + length))
    api.complete(prompt, max_tokens=1)
    first, again = (api.complete(prompt, echo=True, logprobs=1, max_tokens=1).choices[0].logprobs for _ in range(2))
    assert [logprob is None for logprob in first.token_logprobs] == [True] + [False] * length
    assert first == again


def test_no_new_tokens_only_score_the_prompt(api):
    """https://github.com/vllm-project/vllm/issues/6521"""
    paris = api.complete(max_tokens=1, logprobs=1).choices[0].logprobs
    completion = api.complete(FRANCE + " Paris", echo=True, logprobs=1, max_tokens=0)
    [choice] = completion.choices
    assert (choice.text, choice.finish_reason, completion.usage.completion_tokens) == (FRANCE + " Paris", "length", 0)
    assert choice.logprobs.token_logprobs[-1:] == pytest.approx(paris.token_logprobs, abs=1e-4)
    assert text(api.complete(echo=True, max_tokens=0)) == FRANCE


def test_an_echo_opens_each_choice_whole_or_streamed(tiny_api):
    prompts = ["a<|im_end|> b", [260, 421]]
    fields = {"echo": True, "logprobs": 1, "n": 2, "temperature": 1, "seed": 1, "logit_bias": {"421": 100}}
    choices = tiny_api.complete(prompts, **fields).choices
    assert [choice.text for choice in choices] == ["a<|im_end|> b" + " ha" * 4] * 2 + [" the" + " ha" * 5] * 2
    assert choices[0].logprobs.text_offset == [0, 0, 1, 11, 13, 16, 19, 22]  # the first token is an added BOS
    parts = [chunk.choices[0] for chunk in tiny_api.complete(prompts, stream=True, **fields)]
    for choice in choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        for key, values in choice.logprobs.to_dict().items():
            assert [value for part in own for value in getattr(part.logprobs, key)] == values


def test_an_echo_survives_a_timeout(api):
    choice = api.complete(echo=True, logprobs=1, extra_body={"timeout": 1e-9}).choices[0]
    assert (choice.text, choice.finish_reason, choice.logprobs.token_logprobs) == (FRANCE, "timeout", [None] * 5)


def test_prompt_logprobs_keep_their_own_count(api):
    [choice] = api.post(COMPLETIONS, prompt=[504, 3575], max_tokens=0, echo=True, logprobs=3, prompt_logprobs=0).json()[
        "choices"
    ]
    first, second = choice["prompt_logprobs"]
    assert (first, list(second), second["3575"]["decoded_token"]) == (None, ["3575"], " capital")
    assert second["3575"]["logprob"] == choice["logprobs"]["token_logprobs"][1]
    assert len(choice["logprobs"]["top_logprobs"][1]) == 4


def test_truncation_keeps_the_end_and_special_tokens_are_optional(tiny_api):
    def prompt_tokens(prompt, **fields):
        return tiny_api.complete(prompt, extra_body=fields).usage.prompt_tokens

    assert prompt_tokens(FRANCE, add_special_tokens=False) == 5
    assert prompt_tokens([260] * 300, truncate_prompt_tokens=-1) == 256 - 4
    assert text(tiny_api.complete(echo=True, max_tokens=0, extra_body={"truncate_prompt_tokens": 2})) == " France is"
