import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.harness import CHAT, HELLO, MODEL, events, refusal


def content(completion):
    return completion.choices[0].message.content


def test_a_chat_completion_has_openais_shape(api):
    body = api.post(CHAT).json()
    ChatCompletion.model_validate(body)
    assert (body["object"], body["model"], body["id"][:9]) == ("chat.completion", MODEL, "chatcmpl-")
    [choice] = body["choices"]
    assert choice["message"].pop("content").startswith("Hello")
    assert choice == {
        "index": 0,
        "message": {"role": "assistant", "refusal": None},
        "logprobs": None,
        "finish_reason": "length",
        "stop_reason": None,
    }


def test_a_stream_opens_with_the_role_and_joins_to_the_whole(api):
    whole = api.chat()
    raw = events(api.post(CHAT, stream=True, top_p=1, stream_options={"include_usage": True}))
    *chunks, last = map(ChatCompletionChunk.model_validate, raw)
    choices = [chunk.choices[0] for chunk in chunks]
    others = [None] * (len(choices) - 1)
    assert [choice.delta.role for choice in choices] == ["assistant", *others]
    assert [choice.finish_reason for choice in choices] == [*others, "length"]
    assert "".join(choice.delta.content or "" for choice in choices) == content(whole)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_an_answer_runs_to_its_end_by_default(api):
    completion = api.chat(max_tokens=None)
    assert completion.choices[0].finish_reason == "stop"
    assert "<|im_end|>" not in content(completion)


def test_logprobs(api):
    choice = api.chat(logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        first, second, third = entry.top_logprobs
        assert (first.token, first.bytes, first.logprob) == (entry.token, entry.bytes, entry.logprob)
        assert 0 > first.logprob >= second.logprob >= third.logprob

    streamed = [chunk.choices[0].logprobs for chunk in api.chat(logprobs=True, top_logprobs=3, stream=True)]
    assert [entry for logprobs in streamed if logprobs for entry in logprobs.content] == entries


def test_top_logprobs_leave_out_an_unlikely_choice(api):
    entries = api.chat(logprobs=True, top_logprobs=1, temperature=100, seed=1).choices[0].logprobs.content
    assert [[top.logprob > entry.logprob for top in entry.top_logprobs] for entry in entries] == [[True]] * 4
    assert [entry.top_logprobs for entry in api.chat(logprobs=True).choices[0].logprobs.content] == [[]] * 4


def test_both_token_limits_hold(api):
    for old, new in [(None, 2), (3, 2), (2, 3)]:
        assert api.chat(max_tokens=old, max_completion_tokens=new).usage.completion_tokens == 2


def test_other_spellings_of_a_conversation(api):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    ornate = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}], "tool_calls": None},
    ]
    assert api.chat(ornate, logprobs=True).choices == api.chat(plain, logprobs=True).choices


def test_a_tokenizer_that_adds_a_bos_does_not_double_the_templates(api, tiny_api):
    """https://github.com/vllm-project/vllm/issues/2012"""
    assert tiny_api.chat().usage.prompt_tokens == api.chat().usage.prompt_tokens
    assert tiny_api.complete().usage.prompt_tokens == api.complete().usage.prompt_tokens + 1


def test_a_conversation_that_is_too_long_is_blamed_on_its_messages(tiny_api):
    error = refusal(tiny_api.post(CHAT, messages=[{"role": "user", "content": " ha" * 300}]))
    assert error["param"] == "messages"
    assert "max_model_len=256" in error["message"]


def prompt_of(api, messages, **fields):
    fields |= {"exclude_input_from_output": False, "skip_special_tokens": False}
    [mark] = api.llm.get_tokenizer().encode("!", add_special_tokens=False)
    return content(api.chat(messages, max_tokens=1, logit_bias={mark: 100}, extra_body=fields)).removesuffix("!")


def test_how_a_prompt_ends(tiny_api):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    for messages, fields, ending in [
        (HELLO, {}, "Hi<|im_end|>\n<|im_start|>assistant\n"),
        (HELLO, {"add_generation_prompt": False}, "Hi<|im_end|>\n"),
        (HELLO, {"continue_final_message": True}, "user\nHi"),
        (begun, {}, "assistant\nWell"),
        (begun, {"continue_final_message": False}, "Well<|im_end|>\n<|im_start|>assistant\n"),
        (begun, {"add_generation_prompt": True}, "Well<|im_end|>\n<|im_start|>assistant\n"),
    ]:
        assert prompt_of(tiny_api, messages, **fields).endswith(ending)
    assert content(tiny_api.chat(begun, extra_body={"echo": True, "choices": ["Well!"]})) == "Well!"
    assert prompt_of(tiny_api, HELLO, add_special_tokens=True) == "<|im_start|>" + prompt_of(tiny_api, HELLO)
    assert prompt_of(tiny_api, HELLO, truncate_prompt_tokens=1) == "\n"


def test_an_earlier_refusal_stays_in_the_conversation(tiny_api):
    messages = [*HELLO, {"role": "assistant", "content": None, "refusal": "I will not."}, *HELLO]
    assert "assistant\nI will not.<|im_end|>" in prompt_of(tiny_api, messages)


def test_openais_defaults_may_be_spelled_out(tiny_api):
    plain = tiny_api.chat()
    spelled = tiny_api.chat(verbosity="medium", prompt_cache_retention="in_memory", service_tier="auto")
    assert (spelled.choices, spelled.service_tier, plain.service_tier) == (plain.choices, "default", None)


def test_prompt_logprobs_come_once(api):
    body = api.post(CHAT, prompt_logprobs=0).json()
    assert [len(entries or ()) for entries in body["prompt_logprobs"]] == [0] + [1] * (
        body["usage"]["prompt_tokens"] - 1
    )
    first, *rest = (chunk.get("prompt_logprobs") for chunk in events(api.post(CHAT, prompt_logprobs=0, stream=True)))
    assert (first, any(rest)) == (body["prompt_logprobs"], False)


@pytest.mark.parametrize("name", ["tgi", "dummy"])
def test_tgis_names_for_the_model(api, name):
    assert api.chat(model=name).choices == api.chat().choices
    chunks = events(api.post(CHAT, model=name, stream=True))
    assert {(chunk["model"], chunk["choices"][0]["delta"]["role"]) for chunk in chunks} == {(MODEL, "assistant")}


def test_a_callers_draft_is_marked_where_it_was_right(tiny_api):
    fields = {"logit_bias": {"421": 100}, "draft_tokens": [421, 421, 260], "speculate": "off"}
    entries = tiny_api.chat(logprobs=True, extra_body=fields).choices[0].logprobs.content
    assert [entry.to_dict().get("drafted") for entry in entries] == [True, True, None, None]
