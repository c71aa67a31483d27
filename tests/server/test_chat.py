from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.harness import CHAT, MODEL, events, refusal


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
    }


def test_a_stream_opens_with_the_role_and_joins_to_the_whole(api):
    whole = api.chat()
    raw = events(api.post(CHAT, stream=True, top_p=1, stream_options={"include_usage": True}))
    *chunks, last = map(ChatCompletionChunk.model_validate, raw)
    choices = [chunk.choices[0] for chunk in chunks]
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * 5
    assert [choice.finish_reason for choice in choices] == [None] * 5 + ["length"]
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
    assert tiny_api.chat().usage.prompt_tokens == api.chat().usage.prompt_tokens
    assert tiny_api.complete().usage.prompt_tokens == api.complete().usage.prompt_tokens + 1


def test_a_conversation_that_is_too_long_is_blamed_on_its_messages(tiny_api):
    error = refusal(tiny_api.post(CHAT, messages=[{"role": "user", "content": " ha" * 300}]))
    assert error["param"] == "messages"
    assert "max_model_len=256" in error["message"]
