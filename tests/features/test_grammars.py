"""Structured output. The tiny model has no EOS unless a request names one, and no idea of any grammar."""

import json
import re

import pydantic
import pytest

from headlong import Request, SamplingParams
from tests.features.oracle import ask, complete, greedy, logits_of, pull_to_end

END = 300
CHOICES = ["yes", "yes, sir", 'a "b"\\\n', "🦒龘"]
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 99}, "tag": {"enum": ["é", None]}},
    "required": ["n", "tag"],
    "additionalProperties": False,
}


def fits_schema(text):
    value = json.loads(text)
    return list(value) == ["n", "tag"] and value["n"] in range(3, 100) and value["tag"] in ("é", None)


GRAMMARS = {
    "schema": ({"json_schema": SCHEMA}, fits_schema),
    "schema as text": ({"json_schema": json.dumps(SCHEMA)}, fits_schema),
    "regex": ({"regex": r"[a-c]{2,5}-[0-9]{3}"}, re.compile(r"[a-c]{2,5}-[0-9]{3}").fullmatch),
    "lark": ({"grammar": 'start: "(" D ("+" D)? ")"\nD: /[0-9]/'}, re.compile(r"\(\d(\+\d)?\)").fullmatch),
    "gbnf": ({"grammar": 'root ::= "(" d ("+" d)? ")"\nd ::= [0-9]'}, re.compile(r"\(\d(\+\d)?\)").fullmatch),
    "choices": ({"choices": CHOICES}, CHOICES.__contains__),
}


@pytest.mark.parametrize("end_id", [None, END])
@pytest.mark.parametrize("search", [{"n": 8}, {"beam_width": 3, "n": 3}], ids=str)
@pytest.mark.parametrize("kind", GRAMMARS)
def test_every_output_fits(llm, kind, search, end_id):
    grammar, fits = GRAMMARS[kind]
    outputs = complete(
        llm, "a", SamplingParams(max_tokens=250, seed=0, temperature=2, end_id=end_id, **grammar, **search)
    )
    assert len(outputs) == search["n"] and len({output.text for output in outputs}) > 1
    for output in outputs:
        assert fits(output.text) and output.finish_reason == "stop"
        assert (output.token_ids[-1] == END) == (end_id is not None)


def test_the_likeliest_allowed_token_is_chosen(llm, oracle):
    allowed = llm.get_tokenizer().encode("abcdefgh")
    [output] = complete(llm, [1], greedy(20, regex="[a-h]+"))
    best = logits_of(oracle, [1, *output.token_ids[:-1]])[:, allowed].argmax(1)
    assert (output.token_ids, output.finish_reason) == ([allowed[index] for index in best], "length")


def test_beams_find_the_likeliest_choices(llm, oracle):
    def logprob(text):
        tokens = [*llm.get_tokenizer().encode(text), END]
        return logits_of(oracle, [1, *tokens[:-1]]).log_softmax(1)[range(len(tokens)), tokens].mean()

    beams = complete(llm, [1], greedy(20, choices=CHOICES, beam_width=6, n=6, end_id=END))
    assert [beam.text for beam in beams] == sorted(CHOICES, key=logprob, reverse=True)


@pytest.mark.parametrize("end_id", [None, END])
def test_best_of_ranks_complete_samples_above_cut_ones(llm, end_id):
    params = SamplingParams(max_tokens=6, seed=0, regex="[a-z]{9}|[0-9]{5}", end_id=end_id, best_of=30, n=29)
    reasons = [output.finish_reason for output in complete(llm, "a", params)]
    assert reasons == sorted(reasons, reverse=True) and set(reasons) == {"stop", "length"}


@pytest.mark.parametrize("end_id", [None, END])
def test_a_complete_beam_outranks_a_cut_one_however_unlikely(llm, end_id):
    [z] = llm.get_tokenizer().encode("z")
    beams = complete(llm, "a", greedy(5, regex="a{9}|zz", logit_bias={z: -50}, beam_width=2, n=2, end_id=end_id))
    assert [(beam.text, beam.finish_reason) for beam in beams] == [("zz", "stop"), ("aaaaa", "length")]


@pytest.mark.parametrize(
    ("params", "text", "last_is_end"),
    [
        ({"regex": "a{2,9}"}, "aa", True),
        ({"regex": "a{2,9}", "min_tokens": 4}, "aaaa", True),
        ({"regex": "a{2,9}", "ignore_eos": True}, "a" * 9, False),
        ({"regex": "aa", "min_tokens": 4}, "aa", False),
        ({"regex": "a{12}"}, "a" * 12, False),
        ({"choices": ["", "a"]}, "", True),
        ({"choices": [""]}, "", True),
    ],
    ids=str,
)
def test_eos_comes_only_where_the_grammar_may_end(llm, params, text, last_is_end):
    [output] = complete(llm, "a", greedy(12, end_id=END, logit_bias={END: 100}, **params))
    assert (output.text, output.finish_reason, END in output.token_ids) == (text, "stop", last_is_end)


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_a_grammar_of_only_the_empty_text_needs_no_eos(llm, mode):
    [output] = complete(llm, "a", greedy(choices=[""], logprobs=0, logprobs_mode=mode))
    assert (output.token_ids, output.finish_reason) == ([], "stop")


def test_a_grammar_that_bans_leave_no_way_fails_alone(llm):
    doomed, healthy = llm.generate(["a", "a"], [greedy(regex="abc", bad_words=["b"]), greedy(regex="abc")])
    assert "no token" in doomed.error and (doomed.outputs[0].text, healthy.outputs[0].text) == ("a", "abc")


def test_a_stream_never_splits_a_character(executor):
    updates = pull_to_end(executor, executor.submit(Request("a", greedy(regex="🦒龘"), streaming=True)))
    assert [update.outputs[0].text for update in updates] == ["", "", "", "🦒", "", "", "龘"]


@pytest.mark.parametrize("width", [1, 2])
def test_a_real_model_fills_in_a_pydantic_model(smol, width):
    class Answer(pydantic.BaseModel, extra="forbid"):
        capital: str = pydantic.Field(max_length=8)

    prompt = ask(smol, "What is the capital of France? Answer in JSON.")
    [output] = complete(smol, prompt, greedy(30, json_schema=Answer, beam_width=width))
    assert (Answer.model_validate_json(output.text).capital, output.token_ids[-1]) == ("Paris", 2)


def test_a_stop_token_that_the_regex_needs_is_allowed(llm):
    [dash] = llm.get_tokenizer().encode("-")
    [output] = complete(llm, "a", greedy(regex="ab-c", stop_token_ids=[dash]))
    assert (output.text, output.finish_reason, output.stop_reason) == ("ab", "length", dash)
