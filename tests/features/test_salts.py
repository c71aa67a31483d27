"""Requests with different cache salts learn nothing of each other from the prefix cache."""

import pytest

from headlong import LLM, Request, RequestError, SamplingParams

PAGE = 16
PARAMS = SamplingParams(max_tokens=3, temperature=0, logprobs=0)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, device="cpu") as llm:
        yield llm


def run(llm, first_token, salt, params=PARAMS, **fields):
    [output] = llm.generate(Request([first_token, *range(4 * PAGE)], params, cache_salt=salt, **fields))
    return output


def test_pages_are_shared_only_under_one_salt_and_the_answer_is_the_same(llm):
    outputs = [run(llm, 1, salt) for salt in (None, "a", "b", "", "a", {0: "b"}, None)]
    assert [output.num_cached_tokens // PAGE for output in outputs] == [0, 0, 0, 0, 4, 4, 4]
    assert all(output.outputs == outputs[0].outputs for output in outputs)


@pytest.mark.parametrize(("index", "shared_pages"), [(2 * PAGE - 1, 1), (2 * PAGE, 2), (2 * PAGE + 1, 2)])
def test_what_precedes_a_later_salt_is_shared(llm, index, shared_pages):
    salts = [{0: "key", index: "ann"}, {0: "key", index: "bob"}, {0: "other key", index: "ann"}]
    assert [run(llm, index, salt).num_cached_tokens // PAGE for salt in salts] == [0, shared_pages, 0]


@pytest.mark.parametrize("salt", [7, b"bytes", {-1: "a"}, {"0": "a"}, {0: None}])
def test_a_bad_salt_is_refused(llm, salt):
    with pytest.raises(RequestError, match="cache_salt"):
        run(llm, 1, salt)
