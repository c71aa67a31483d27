"""A grammar goes on from the part of the answer that the prompt holds."""

import json
import re

import pytest

from headlong import Request, RequestError, SamplingParams
from tests.features.oracle import complete, greedy
from tests.schema_samples import BOOL, CHECKED, DIGIT, closed, fits

END = 300
TOWN = closed(
    ["town", "codes", "port"],
    town={"enum": ["Liège", "Lille", "a/b🦒"]},
    codes={"type": "array", "items": DIGIT, "uniqueItems": True, "maxItems": 3},
    port=closed("ab", a=BOOL, b={"type": "integer", "minimum": 0, "maximum": 99}),
)
VALUE = {"port": {"b": 12, "a": False}, "codes": [1, 2], "town": "Liège"}
GRAMMARS = {
    "schema": ({"json_schema": TOWN}, '{"town": "Li', lambda text: fits(TOWN, text)),
    "regex": ({"regex": "é[a-c]{3} [0-9]"}, "éab", re.compile("é[a-c]{3} [0-9]").fullmatch),
    "lark": ({"grammar": 'start: "(" /[0-9]{2}/ ")"'}, "(4", re.compile(r"\(\d\d\)").fullmatch),
    "gbnf": ({"grammar": 'root ::= "a b " [0-9]'}, "a b ", re.compile(r"a b \d").fullmatch),
    "choices": ({"choices": ["yes", "yet", "no"]}, "y", ["yes", "yet", "no"].__contains__),
}


@pytest.fixture(scope="module")
def go_on(llm):
    quiet = dict.fromkeys(llm.get_tokenizer().encode(" \t\r\n"), -20)

    def go_on(prefix, **params):
        params = SamplingParams(**{"max_tokens": 99, "seed": 0, "temperature": 4, "logit_bias": quiet} | params)
        outputs = complete(llm, "a" + prefix[-20:], params, answer_prefix=prefix)
        assert all(output.finish_reason == "stop" for output in outputs)
        return [prefix + output.text for output in outputs]

    return go_on


@pytest.mark.parametrize("search", [{"n": 6}, {"best_of": 3}, {"beam_width": 2, "n": 2}], ids=str)
@pytest.mark.parametrize("kind", GRAMMARS)
def test_the_prefix_and_the_output_fit_together(go_on, kind, search):
    grammar, prefix, right = GRAMMARS[kind]
    assert all(map(right, go_on(prefix, **grammar, **search)))


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(VALUE, ensure_ascii=False),
        "\n" + json.dumps(VALUE, indent=14, ensure_ascii=False) + "\n",
    ],
    ids=["one line", "indented"],
)
def test_json_goes_on_from_anywhere_in_any_order_of_keys(go_on, text):
    for end in range(1, len(text) + 1):
        if not re.search(r"(   |[a-z]{2})\Z", text[:end]):
            assert fits(TOWN, go_on(text[:end], json_schema=TOWN, end_id=END)[0]), text[:end]


@pytest.mark.parametrize("prefix", [r'{"town": "Li\u00e8', r'{"t\u006fwn": "a\/b\ud83e\udd92', '{"town":' + " " * 50])
def test_json_goes_on_from_what_the_model_could_not_have_written(go_on, prefix):
    assert fits(TOWN, go_on(prefix, json_schema=TOWN)[0])


@pytest.mark.parametrize("params", [{}, {"end_id": END}, {"end_id": END, "min_tokens": 3}, {"beam_width": 2}], ids=str)
def test_a_prefix_that_is_complete_ends_at_once(go_on, params):
    assert go_on(whole := json.dumps(VALUE), json_schema=TOWN, **params) == [whole]
    assert go_on("12 ", json_schema={"type": "integer"}, **params) == ["12 "]
    assert go_on("no", choices=["yes", "no"], **params) == ["no"]


@pytest.mark.parametrize("lead_in", ["The answer is", "yesterday [1]:", " "])
@pytest.mark.parametrize("kind", ["regex", "gbnf", "choices"])
def test_a_grammar_starts_after_words_that_lead_up_to_it(go_on, kind, lead_in):
    grammar, _, right = GRAMMARS[kind]
    assert right(go_on(lead_in, **grammar)[0].removeprefix(lead_in))


@pytest.mark.parametrize("begun", ["", '{"town": "Li'])
def test_json_starts_after_a_fence_or_where_it_opens(go_on, begun):
    assert fits(TOWN, go_on("Here:\n```json\n" + begun, json_schema=TOWN)[0].removeprefix("Here:\n```json\n"))


@pytest.mark.parametrize(
    ("grammar", "prefix", "problem"),
    [
        ({"json_schema": TOWN}, '{"town": "Lo', """'o' cannot follow '{"town": "L'"""),
        ({"json_schema": TOWN}, '["Li', """none starts with '["Li'"""),
        ({"json_schema": TOWN}, 'Sure: {"town": 5', "cannot follow"),
        ({"regex": r"\d{3}-\d"}, "555-x", "'x' cannot follow '555-'"),
        ({"json_schema": CHECKED["back-reference"]}, '"ab"', "breaks its schema"),
        ({"choices": ["yes"]}, "yes ", "' ' cannot follow 'yes'"),
        ({"regex": "a"}, 5, "must hold"),
    ],
)
def test_a_prefix_that_cannot_begin_the_answer_is_refused(llm, grammar, prefix, problem):
    with pytest.raises(RequestError, match=f"answer_prefix .*{re.escape(problem)}"):
        llm.generate(Request("a", greedy(**grammar), answer_prefix=prefix))


def test_a_draft_goes_on_from_the_prefix_too(llm):
    params, fields = greedy(60, json_schema=TOWN), {"answer_prefix": '{"town": "Li'}
    [plain] = complete(llm, "a", params, **fields)
    [drafted] = complete(llm, "a", params, draft_tokens=plain.token_ids[:8], **fields)
    assert drafted.token_ids == plain.token_ids


def test_a_chat_goes_on_from_its_last_message(smol):
    schema, start = closed(["town"], town={"type": "string", "maxLength": 12}), '{"town": "Li'
    messages = [
        {"role": "user", "content": "Name Portugal's capital, in JSON."},
        {"role": "assistant", "content": start},
    ]
    [result] = smol.chat(messages, greedy(20, json_schema=schema))
    assert result.outputs[0].finish_reason == "stop" and fits(schema, start + result.outputs[0].text)
