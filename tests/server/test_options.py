import collections
import json
import re
import statistics

import pytest

from tests.server.harness import CHAT, COMPLETIONS, FRANCE, events, refusal

ROUTES = pytest.mark.parametrize("route", [COMPLETIONS, CHAT])


def whole(api, route, **fields):
    """Each choice's text and finish reason."""
    choices = api.post(route, **fields).raise_for_status().json()["choices"]
    assert [choice["index"] for choice in choices] == list(range(len(choices)))
    return [
        (choice.get("message", {}).get("content", choice.get("text")), choice["finish_reason"]) for choice in choices
    ]


def streamed(api, route, **fields):
    texts, reasons = collections.defaultdict(str), {}
    for chunk in events(api.post(route, stream=True, **fields)):
        [choice] = chunk["choices"]
        assert reasons.get(choice["index"]) is None
        texts[choice["index"]] += choice["delta"].get("content", "") if route == CHAT else choice["text"]
        reasons[choice["index"]] = choice["finish_reason"]
    return [(texts[index], reasons[index]) for index in range(len(texts))]


@ROUTES
@pytest.mark.parametrize("fields", [{}, {"best_of": 4}, {"beam_width": 3}], ids=str)
def test_several_choices_whole_and_streamed(api, route, fields):
    fields = fields | {"n": 2, "temperature": 1.5, "seed": 1, "logprobs": route == CHAT or 1}
    choices = whole(api, route, **fields)
    assert len(choices) == len(set(choices)) == 2
    assert streamed(api, route, **fields) == choices


@pytest.mark.parametrize("fields", [{"n": 2, "temperature": 1.5, "seed": 1}, {"n": 2, "beam_width": 3}], ids=str)
def test_choices_are_numbered_prompt_by_prompt(api, fields):
    prompts = [FRANCE, "Once upon a time"]
    expected = [choice for prompt in prompts for choice in whole(api, COMPLETIONS, prompt=prompt, **fields)]
    assert whole(api, COMPLETIONS, prompt=prompts, **fields) == expected
    assert streamed(api, COMPLETIONS, prompt=prompts, **fields) == expected
    usage = api.complete(prompts, extra_body=fields).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (5 + 4, 2 * 2 * 4)


def test_best_of_ranks_by_log_prob_per_token(tiny_api):
    def scores(**fields):
        choices = tiny_api.complete(temperature=1, seed=1, logprobs=0, stop=["a"], **fields).choices
        return [choice.logprobs.token_logprobs for choice in choices]

    samples = scores(n=16)
    by_mean, by_sum = (sorted(samples, key=key, reverse=True)[:3] for key in (statistics.fmean, sum))
    assert scores(n=3, best_of=16) == by_mean != by_sum
    assert refusal(tiny_api.post(COMPLETIONS, best_of=129))["param"] == "best_of"


def test_best_of_prefers_a_finished_structure(tiny_api):
    def reasons(**fields):
        fields |= {"choices": ["a", "b" * 99], "temperature": 1, "seed": 1, "max_tokens": 2}
        return [reason for _, reason in whole(tiny_api, COMPLETIONS, **fields)]

    drawn = reasons(n=16)
    assert set(drawn) == {"stop", "length"}
    assert reasons(n=15, best_of=16) == sorted(drawn, reverse=True)[:15]


@ROUTES
def test_a_top_p_of_zero_leaves_the_likeliest_token(tiny_api, route):
    assert whole(tiny_api, route, top_p=0, temperature=2) == whole(tiny_api, route)


@ROUTES
def test_a_bias_has_string_keys_and_penalties_outweigh_it(api, route):
    [cat] = api.llm.get_tokenizer().encode(" cat")
    for fields, count in [({}, 4), ({"presence_penalty": 200}, 1), ({"frequency_penalty": 60}, 2)]:
        [(text, _)] = whole(api, route, logit_bias={str(cat): 100}, **fields)
        assert text.count(" cat") == count


@pytest.mark.parametrize(
    "fields", [{"repetition_penalty": 5}, {"no_repeat_ngram_size": 2}, {"bad_words": ["cat"]}], ids=str
)
def test_bans_break_a_loop(api, fields):
    loop = {"prompt": "dog cat " * 4 + "dog", "max_tokens": 1}
    assert whole(api, COMPLETIONS, **loop) == [(" cat", "length")] != whole(api, COMPLETIONS, **loop, **fields)


@ROUTES
def test_structured_output(api, route):
    def text(**fields):
        [(text, reason)] = streamed(api, route, max_tokens=40, **fields)
        assert reason == "stop"
        return text

    schema = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}
    assert json.loads(text(json_schema=schema)) == {"a": 7}
    assert re.fullmatch(r"\d{3}", text(regex="[0-9]{3}"))
    assert text(choices=["Oslo", "Lima"]) in ("Oslo", "Lima")
    assert text(grammar='start: "a" "b"') == "ab"


@ROUTES
@pytest.mark.parametrize("read", [whole, streamed])
@pytest.mark.parametrize("timeout", [1e-9, 0.2])
def test_a_timeout_ends_every_choice(api, route, read, timeout):
    choices = read(api, route, n=2, max_tokens=8000, ignore_eos=True, timeout=timeout)
    assert [reason for _, reason in choices] == ["timeout"] * 2


SEVEN = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}


@ROUTES
@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": SEVEN}}},
        {"response_format": {"type": "json_schema", "value": {"schema": SEVEN}}},
        {"response_format": {"type": "json_object", "value": SEVEN}},
        {"response_format": {"type": "json", "value": json.dumps(SEVEN)}},
        {"response_format": {"type": "regex", "value": r'\{"a":7\}'}},
        {"guided_json": SEVEN},
        {"guided_regex": r'\{"a":7\}'},
        {"guided_choice": ['{"a":7}']},
        {"guided_grammar": r'root ::= "{\"a\":7}"'},
        {"structured_outputs": {"json": SEVEN}},
        {"structured_outputs": {"choice": ['{"a":7}']}},
    ],
    ids=lambda fields: str(fields)[:48],
)
def test_other_spellings_of_structured_output(tiny_api, route, fields):
    [(text, reason)] = whole(tiny_api, route, max_tokens=120, **fields)
    assert (json.loads(text), reason) == ({"a": 7}, "stop")


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
)
def test_any_json_object(tiny_api, fields):
    closing = dict.fromkeys(tiny_api.llm.get_tokenizer().encode("}", add_special_tokens=False), 100)
    [(text, _)] = whole(tiny_api, CHAT, logit_bias=closing, max_tokens=120, **fields)
    assert isinstance(json.loads(text), dict)


def test_vllms_way_to_ask_for_beams(api):
    assert whole(api, COMPLETIONS, use_beam_search=True, n=3) == whole(api, COMPLETIONS, beam_width=3, n=3)
    assert whole(api, COMPLETIONS, use_beam_search=True, best_of=3) == whole(api, COMPLETIONS, beam_width=3)
    assert whole(api, COMPLETIONS, use_beam_search=True, temperature=9) == whole(api, COMPLETIONS)


def test_the_options_of_a_request(tiny_api):
    def post(prompt=(260, 421), **fields):
        return tiny_api.post(COMPLETIONS, prompt=prompt, logprobs=0, **fields).raise_for_status().json()

    plain = post()["choices"]
    assert post(position_ids=[0, 1], input_token_extra_ids=[1, 2])["choices"] == plain
    assert post(position_ids=[0, 90])["choices"] != plain
    tables = [[[(-1) ** (index // period) for index in range(128)]] for period in (1, 2)]
    assert len({str(post([260, 49152], prompt_embedding_table=table, echo=True)["choices"]) for table in tables}) == 2
    assert post(exclude_input_from_output=False)["choices"] == post(echo=True)["choices"] != plain
    assert post(client_id=7)["client_id"] == 7
