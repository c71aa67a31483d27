"""Bad input gets a short error that names its cause, and harms no other request."""

import math

import pytest

from headlong import LLM, OptionError, Request, RequestError, SamplingParams
from tests.tiny import edited_weights, random_prompt

SHORT = SamplingParams(max_tokens=8, temperature=0, logprobs=1)


def assert_refused(llm, request, *causes):
    before = llm.stats().generated_tokens
    with pytest.raises(RequestError) as refusal:
        llm.generate([Request([1], SHORT), request])
    assert all(cause in str(refusal.value) for cause in causes) and len(str(refusal.value)) < 130
    assert llm.generate([1], SHORT)[0].outputs[0].finish_reason == "length"
    assert llm.stats().generated_tokens == before + 8  # nothing of the refused batch ran


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([1] * 512, "512 tokens"),
        ("a" * 9000, "max_model_len=512"),
        ([1, 301], "id 301"),
        ([-1], "id -1"),
        ([10**200], "outside the vocabulary"),
        ([1.0], "integer"),
        ([[1, 2]], "integer"),
        ([True], "integer"),
        (b"abc", "bytes"),
        (None, "NoneType"),
        ("\ud800", "surrogate"),
        ({"text": "a"}, "prompt_token_ids"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt(llm, prompt, cause):
    assert_refused(llm, Request(prompt), "prompt", cause)


BAD_PARAMS = {
    "max_tokens": [0, 1.5, math.nan, True],
    "temperature": [math.nan, math.inf, -0.1, "1", 10**400],
    "top_k": [-2, math.nan],
    "top_p": [math.nan, 0, 1.1],
    "seed": [-(2**63) - 1, -1.0, 2**64],
    "logprobs": [-1, 21, False],
    "stop": ["", [1], "\ud800"],
    "stop_token_ids": [[301], [-1], 5],
    "ignore_eos": ["no"],
    "include_stop_str_in_output": [None],
    "skip_special_tokens": [0],
}


@pytest.mark.parametrize("field", BAD_PARAMS)
def test_a_bad_sampling_parameter(llm, field):
    for value in BAD_PARAMS[field]:
        assert_refused(llm, Request("a", SamplingParams(**{field: value})), field)


@pytest.mark.parametrize(("field", "value"), [("priority", math.nan), ("priority", 2), ("params", {"top_k": 1})])
def test_a_bad_request_field(llm, field, value):
    assert_refused(llm, Request("a", **{field: value}), field)


@pytest.mark.parametrize(("field", "entry"), [("stop", "xyz"), ("stop_words", [1, 2, 3])])
def test_too_many_stops(llm, field, entry):
    assert_refused(llm, Request("a", SamplingParams(**{field: [entry] * 257})), field, "257", "256")
    assert llm.generate("a", SamplingParams(max_tokens=1, **{field: [entry] * 256}))[0].error is None


def test_too_few_sampling_params(llm):
    with pytest.raises(RequestError, match="sampling_params has 1 entries for 2 prompts"):
        llm.generate(["a", "b"], [SHORT])


def test_text_needs_a_tokenizer(tiny_copy):
    (tiny_copy / "tokenizer.json").unlink()
    with LLM(tiny_copy, device="cpu", threads=1) as llm:
        assert_refused(llm, Request("a"), "prompt", "tokenizer.json")
        assert_refused(llm, Request([1], SamplingParams(stop="a")), "stop", "tokenizer.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_memory_utilization": math.nan}, "gpu_memory_utilization=nan"),
        ({"max_num_seqs": 0}, "max_num_seqs=0"),
        ({"scheduler_policy": "fair"}, "scheduler_policy='fair'"),
        ({"max_model_length": 64}, "did you mean max_model_len"),
        ({"max_model_len": 513}, "exceeds the model's context"),
    ],
)
def test_a_bad_engine_option(tiny_model, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(tiny_model, device="cpu", **options)


@pytest.mark.parametrize("policy", ["max_utilization", "guaranteed_no_evict", "static_batch"])
@pytest.mark.parametrize("limit", ["max_model_len", "kv_cache_tokens"])
def test_a_request_is_cut_to_what_fits_or_refused(tiny_model, limit, policy):
    with LLM(tiny_model, device="cpu", threads=1, scheduler_policy=policy, **{limit: 64}) as llm:
        assert_refused(llm, Request(random_prompt(64)), "64 tokens", "max_model_len=64")
        asked = [(63, None), (60, 50), (48, None), (48, 10**30)]
        outputs = llm.generate([Request(random_prompt(n), SamplingParams(max_tokens=most)) for n, most in asked])
    assert [len(output.outputs[0].token_ids) for output in outputs] == [1, 4, 16, 16]
    assert {output.outputs[0].finish_reason for output in outputs} == {"length"}


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_request_that_meets_nan_fails_alone(tiny_copy, quantization, poison):
    options = {"device": "cpu", "threads": 1, "quantization": quantization, "kv_cache_tokens": 128}
    with LLM(tiny_copy, **options) as llm:
        [[late]] = (output.outputs for output in llm.generate([7], SHORT))
        tried = llm.generate([random_prompt(length, seed) for seed in (1, 2, 3) for length in (3, 20)], SHORT)
    spared = [each for each in tried if late.token_ids[2] not in each.prompt_token_ids + each.outputs[0].token_ids]
    healthy, expected = [each.prompt_token_ids for each in spared[:2]], [each.outputs for each in spared[:2]]
    assert len(healthy) == 2
    with edited_weights(tiny_copy) as tensors:
        tensors["model.embed_tokens.weight"][late.token_ids[2], 5] = poison
    doomed = [late.token_ids[2]] * 40
    sampled = SamplingParams(top_k=5, top_p=0.5, logprobs=3)

    with LLM(tiny_copy, **options) as llm:
        first, second, *others = llm.generate([doomed, [7], *healthy], [sampled, SHORT, SHORT, SHORT])
        assert [output.outputs for output in others] == expected
        for output, token_ids in ((first, []), (second, late.token_ids[:3])):
            assert (output.outputs[0].finish_reason, output.outputs[0].token_ids) == ("error", token_ids)
            assert "NaN" in output.error
        # This leaves NaN in every page, and the next requests must reuse them.
        assert llm.generate((doomed * 4)[:127], SHORT)[0].num_cached_tokens == 0
        assert [output.outputs for output in llm.generate(healthy, SHORT)] == expected


@pytest.mark.parametrize("chunk", [20, 32, 64])
def test_nan_just_after_a_shared_page_does_not_spoil_the_page(tiny_copy, chunk):
    """A chunk that does not end its prompt has no logits to check, so its pages are offered for reuse unseen."""
    options = {"device": "cpu", "threads": 1, "max_num_batched_tokens": chunk}
    healthy = random_prompt(20, seed=1)
    with LLM(tiny_copy, **options) as llm:
        [expected] = llm.generate(healthy, SHORT)
    poisoned = min(set(range(301)) - {*healthy, *expected.outputs[0].token_ids})
    with edited_weights(tiny_copy) as tensors:
        tensors["model.embed_tokens.weight"][poisoned, 5] = math.nan

    with LLM(tiny_copy, **options) as llm:
        doomed, beside = llm.generate([[*healthy[:16], poisoned, *random_prompt(150)], healthy], SHORT)
        [after] = llm.generate(healthy, SHORT)
    assert "NaN" in doomed.error
    for output in (beside, after):
        assert (output.num_cached_tokens, output.outputs) == (16, expected.outputs)
