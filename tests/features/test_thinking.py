"""Thinking budgets. The oracle is the same model without one, prompted again with its thought closed by hand."""

import dataclasses
import json
import shutil
from unittest import mock

import pytest
from msgspec.structs import replace

from headlong import LLM, Request, RequestError, SamplingParams
from headlong.engine.structured_output import StructuredOutputManager
from headlong.runner import sizing, startup
from tests.features.oracle import EXACT, complete, greedy
from tests.tiny import TEMPLATE, edit_json

pytestmark = pytest.mark.usefixtures("never_late")

HELLO = [{"role": "user", "content": "Hi"}]
THINKS = TEMPLATE + "<think>{# </think> #}"
SAMPLED = SamplingParams(max_tokens=40, seed=3, logprobs=1, thinking_token_budget=9, speculate="off")


def save_thinker(model, folder, template=THINKS):
    """Its markers are text, so `</think>` takes eight tokens."""
    folder = shutil.copytree(model, folder / "thinker")
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


@pytest.fixture(scope="module")
def thinker(tiny_model, tmp_path_factory):
    return save_thinker(tiny_model, tmp_path_factory.mktemp("thinking"))


@pytest.fixture(scope="module")
def llm(thinker):
    with LLM(thinker, draft_model=thinker, num_speculative_tokens=12, max_model_len=128, **EXACT) as llm:
        yield llm


def encode(llm, text):
    return llm.get_tokenizer().encode(text)


def chat(llm, params, **options):
    [output] = llm.chat(HELLO, params, **options)
    assert output.error is None
    return output.outputs


def thought_length(llm, completion):
    ending, tokens = encode(llm, "</think>"), completion.token_ids
    return next((at for at in range(len(tokens)) if tokens[at : at + len(ending)] == ending), None)


@pytest.mark.parametrize("budget", [0, 1, 9])
def test_a_thought_is_closed_at_its_budget_and_the_model_goes_on_from_there(llm, budget):
    prompt = llm.chat_request(HELLO).prompt
    closed = chat(llm, greedy(10))[0].token_ids[:budget] + encode(llm, "</think>")
    [answer] = complete(llm, prompt + closed, greedy(30 - len(closed)))
    params = greedy(30, thinking_token_budget=budget)
    assert chat(llm, params)[0].token_ids == closed + answer.token_ids
    assert complete(llm, prompt, params)[0].token_ids == closed + answer.token_ids  # as a plain prompt


def test_a_budget_counts_from_where_the_model_opens_its_thought(llm):
    params = greedy(40, thinking_token_budget=5, grammar="start: /(<think>t+<\\/think>)?a/")
    params.logit_bias = dict.fromkeys(encode(llm, "t"), 100) | dict.fromkeys(encode(llm, "<"), 50)
    assert complete(llm, "u:Hi;a:", params)[0].text == "<think>ttttt</think>a"


@pytest.mark.parametrize("prompt", ["u:Hi;a:", "u:Hi;a:<think>done</think>"])
def test_without_a_thought_a_budget_changes_nothing(llm, prompt):
    free = dataclasses.replace(SAMPLED, thinking_token_budget=-1)
    assert complete(llm, prompt, dataclasses.replace(SAMPLED, thinking_token_budget=0)) == complete(llm, prompt, free)


@pytest.mark.parametrize(("budget", "length"), [(31, 31), (32, 24), (10**12, 24)])
def test_a_budget_leaves_room_for_an_answer(llm, budget, length):
    [completion] = chat(llm, dataclasses.replace(SAMPLED, thinking_token_budget=budget))
    assert (thought_length(llm, completion), len(completion.token_ids)) == (length, 40)


@pytest.mark.parametrize("source", ["suffix", "lookahead", "draft"])
@pytest.mark.parametrize("grammar", [{}, {"regex": "a{9}"}], ids=["free", "grammar"])
def test_drafts_change_no_bit(llm, source, grammar):
    params = dataclasses.replace(SAMPLED, logit_bias=dict.fromkeys(encode(llm, "a"), 7), **grammar)
    before = llm.stats().accepted_tokens
    drafted = chat(llm, dataclasses.replace(params, speculate=source))
    assert llm.stats().accepted_tokens > before
    assert drafted == chat(llm, params)
    assert thought_length(llm, drafted[0]) == 9


def test_a_callers_draft_is_accepted_through_the_ending_and_not_past_the_budget(llm):
    request = llm.chat_request(HELLO, SAMPLED)
    [expected], [unlimited] = chat(llm, SAMPLED), chat(llm, dataclasses.replace(SAMPLED, thinking_token_budget=None))
    for guess, num_right in ((expected, 20), (unlimited, 9)):
        before = llm.stats().accepted_tokens
        assert llm.generate(dataclasses.replace(request, draft_tokens=guess.token_ids[:20]))[0].outputs == [expected]
        assert llm.stats().accepted_tokens - before == num_right


@pytest.mark.parametrize("several", [{"n": 3}, {"n": 3, "beam_width": 3}], ids=["samples", "beams"])
def test_each_fork_has_the_whole_budget(llm, several):
    outputs = chat(llm, dataclasses.replace(SAMPLED, **several))
    assert len({tuple(each.token_ids) for each in outputs}) == 3
    assert [thought_length(llm, each) for each in outputs] == [9] * 3


def test_structured_output_follows_a_thought_that_was_cut_inside_a_character(llm):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    params = greedy(
        60, thinking_token_budget=4, json_schema=schema, logit_bias=dict.fromkeys(encode(llm, "\u3041"), 100)
    )
    thought, _, answer = chat(llm, params)[0].text.partition("</think>")
    assert (thought, json.loads(answer)) == ("\u3041" * 2, {"a": 1})


def crowd(llm, **params):
    """Budgets that end at different steps, between requests whose grammars leave masks in the sampler's rows."""
    requests = []
    for seed in range(4):
        own = dataclasses.replace(SAMPLED, seed=seed, max_tokens=70, thinking_token_budget=5 + 14 * seed, **params)
        requests += [llm.chat_request(HELLO, own), Request("x", greedy(3 + 9 * seed, regex="[ab]+"))]
    return requests


def test_neighbours_preemption_and_overlapping_steps_change_no_bit(llm, thinker):
    expected = [llm.generate(request)[0].outputs for request in crowd(llm)]
    assert [thought_length(llm, outputs[0]) for outputs in expected[::2]] == [5, 19, 33, 47]

    def as_on_a_gpu(limits, *others):
        return sizing.fit_to_layers(replace(limits, max_steps_in_flight=2), *others)

    options = {"max_model_len": 96, "kv_cache_tokens": 192}
    with mock.patch.object(startup, "fit_to_layers", as_on_a_gpu), LLM(thinker, **options, **EXACT) as small:
        assert small.info.limits.max_steps_in_flight == 2
        assert [output.outputs for output in small.generate(crowd(small))] == expected
        assert small.stats().preemptions


def test_steps_wait_for_the_host_only_while_the_ending_is_forced(llm):
    finish = StructuredOutputManager.finish
    with mock.patch.object(StructuredOutputManager, "finish", autospec=True, side_effect=finish) as guided:
        chat(llm, SAMPLED)
    assert guided.call_count == len("</think>")


def test_effort_sets_a_budget_only_where_the_template_does_not_read_it(llm, tiny_model, tmp_path):
    def budget(llm, params=None, **options):
        return llm.chat_request(HELLO, params, **options).params.thinking_token_budget

    assert [budget(llm, reasoning_effort=effort) for effort in ("low", "high", "max", None)] == [
        1024,
        16384,
        None,
        None,
    ]
    assert budget(llm, SAMPLED, reasoning_effort="low") == 9
    with LLM(save_thinker(tiny_model, tmp_path, "{{ reasoning_effort }}" + THINKS), **EXACT) as reader:
        assert budget(reader, reasoning_effort="low") is None


@pytest.mark.parametrize("budget", [-2, 1.5, "9", True])
def test_a_bad_budget_is_refused(llm, budget):
    with pytest.raises(RequestError, match=r"^thinking_token_budget must be an integer"):
        chat(llm, greedy(thinking_token_budget=budget))
