"""Whatever the tiny model writes under a schema, a validator of other makers accepts, or the request fails."""

import json

import pytest

from headlong import Request, SamplingParams
from tests.features.oracle import complete, greedy
from tests.schema_samples import BOOL, CHECKED, DIGIT, ENFORCED, PYDANTIC, closed, fits

END = 300


@pytest.fixture(scope="module")
def bias(llm):
    def bias(**by_text):
        return {llm.get_tokenizer().encode(text)[0]: amount for text, amount in by_text.items()}

    return bias


@pytest.fixture(scope="module")
def sampled(bias):
    """Left to itself, the model would seldom end a string or a number."""
    closing = bias(**{'"': 12, "@": 6, **dict.fromkeys(",]}:/", 3), **dict.fromkeys(" \t\r\n", -20)}) | {END: 3}

    def sampled(schema, **params):
        usual = {"max_tokens": 200, "seed": 0, "temperature": 2, "end_id": END, "logit_bias": closing}
        return SamplingParams(json_schema=schema, **usual | params)

    return sampled


@pytest.mark.parametrize("name", ENFORCED)
def test_the_masks_alone_keep_every_sample_right(llm, sampled, name):
    texts = [each.text for each in complete(llm, "a", sampled(ENFORCED[name], n=12)) if each.finish_reason == "stop"]
    assert len(texts) >= 8
    for text in texts:
        assert fits(ENFORCED[name], text), text
        if name in PYDANTIC:
            PYDANTIC[name].validate_json(text)


@pytest.mark.parametrize("end_id", [None, END])
@pytest.mark.parametrize("name", CHECKED)
def test_a_value_that_breaks_its_schema_is_an_error(llm, sampled, name, end_id):
    params = [sampled(CHECKED[name], seed=seed, end_id=end_id, temperature=8) for seed in range(16)]
    results = llm.generate(["a"] * len(params), params)
    assert {result.fault for result in results} == {None, "request"}
    for result in results:
        [output] = result.outputs
        assert output.finish_reason == ("stop" if fits(CHECKED[name], output.text) else "error")
        assert result.error is None or "breaks its schema" in result.error


@pytest.mark.parametrize("search", [{"best_of": 16, "n": 2}, {"beam_width": 4, "n": 2}], ids=str)
def test_a_search_passes_over_values_that_break_the_schema(llm, sampled, search):
    outputs = complete(llm, "a", sampled(CHECKED["back-reference"], **search))
    assert len(outputs) == 2 and {(each.text, each.finish_reason) for each in outputs} <= {
        ('"aa"', "stop"),
        ('"bb"', "stop"),
    }


@pytest.mark.parametrize("search", [{"n": 3}, {"best_of": 3}, {"beam_width": 3}], ids=str)
def test_a_search_that_finds_no_right_value_fails(llm, sampled, search):
    [result] = llm.generate("a", sampled({"enum": [2, 4], "not": {"multipleOf": 2}}, **search))
    assert "breaks its schema (not) at $" in result.error
    assert all(output.finish_reason == "error" for output in result.outputs)


def test_a_number_that_is_wrong_so_far_goes_on(llm, bias):
    schema = {"type": "integer", "not": {"multipleOf": 2}}
    pushed = {"logit_bias": bias(**{"2": 90, "3": 60}) | {END: 99}, "presence_penalty": 50}
    for grammar in ({"json_schema": schema}, {"grammar": f"start: %json {json.dumps(schema)}"}):
        [output] = complete(llm, "a", greedy(end_id=END, **grammar, **pushed))
        assert (output.text, output.finish_reason) == ("23", "stop")


@pytest.mark.parametrize("in_lark", [False, True])
@pytest.mark.parametrize("name", ["set of enum", "set of lists"])
def test_drafts_change_neither_values_nor_verdicts(llm, sampled, name, in_lark):
    schema = closed("a", a=(ENFORCED | CHECKED)[name]) | {"$defs": ENFORCED["set of enum"]["$defs"]}
    grammar = {"grammar": f'start: (value ";"){{2}}\nvalue: %json {json.dumps(schema)}'} if in_lark else {}

    def run(seed, **fields):
        [result] = llm.generate(Request("a", sampled(None if in_lark else schema, seed=seed, **grammar), **fields))
        return result.outputs[0].token_ids, result.error

    plain = [run(seed) for seed in range(5)]
    for seed, (tokens, error) in enumerate(plain):
        assert run(seed, prediction=tokens) == run(seed, prediction=plain[seed - 1][0]) == (tokens, error)
    assert any(error for _, error in plain) == (name in CHECKED)


@pytest.mark.parametrize(
    ("stop", "kept", "text", "reason"),
    [("7", False, '{"a":', "length"), ("}", False, '{"a":7', "length"), ("}", True, '{"a":7}', "stop")],
)
@pytest.mark.parametrize("kind", ["stop", "stop_token_ids"])
@pytest.mark.parametrize("in_lark", [False, True])
def test_a_value_that_a_stop_cuts_short_does_not_report_stop(llm, sampled, in_lark, kind, stop, kept, text, reason):
    schema = closed("a", a={"const": 7})
    params = {kind: stop if kind == "stop" else llm.get_tokenizer().encode(stop), "include_stop_str_in_output": kept}
    params |= {"grammar": f"start: %json {json.dumps(schema)}"} if in_lark else {}
    [output] = complete(llm, "a", sampled(None if in_lark else schema, **params))
    assert (output.text, output.finish_reason) == (text, reason) and output.stop_reason is not None


def test_a_stop_string_after_a_whole_value_reports_stop(llm, sampled):
    schema = closed("ab", a=DIGIT, b={"type": "array", "items": BOOL, "uniqueItems": True})
    [output] = complete(llm, "a", sampled(None, grammar=f'start: %json {json.dumps(schema)} "</>"', stop="</>"))
    assert output.finish_reason == "stop" and fits(schema, output.text)
