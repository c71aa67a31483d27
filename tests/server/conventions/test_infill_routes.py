"""Code completion as editors ask for it: `suffix`, /infill and /completion."""

import json

import pytest

from headlong.server.llama_cpp.reply import LineLimits
from tests.server.harness import COMPLETIONS, refusal

HOLE = {"input_prefix": "def f(", "input_suffix": "):"}
PROMPT = "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"
IN_A_FILE = f"<|file_sep|>filename\n{PROMPT}"
FILE_SEP = 260
# What llama.vim sends besides the text.
EDITOR = {"id_slot": 0, "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "cache_prompt": True}
EDITOR |= {"stop": [], "stream": False, "n_indent": 0, "t_max_prompt_ms": 500, "t_max_predict_ms": 600_000}


def choice_of(api, **fields):
    return api.post(COMPLETIONS, return_token_ids=True, **fields).json()["choices"][0]


def infill(api, route="/infill", **fields):
    response = api.http.post(route, json=(HOLE if route == "/infill" else {}) | {"n_predict": 6} | fields)
    assert response.status_code == 200, response.text
    if not fields.get("stream"):
        return response.json()
    return [json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if line]


def test_a_suffix_makes_the_models_own_prompt(coder):
    expected = choice_of(coder, prompt=PROMPT)
    assert choice_of(coder, prompt="def f(", suffix="):") == expected
    assert choice_of(coder, prompt=[expected["prompt_token_ids"][2:8]], suffix="):") == expected
    assert coder.complete("def f(", suffix="):").choices[0].text == expected["text"]
    assert coder.llm.infill_request("def f(", "):").prompt == expected["prompt_token_ids"]
    assert choice_of(coder, prompt="a", suffix="") == choice_of(coder, prompt="a")


def test_a_marker_ends_the_middle(coder):
    choice = choice_of(coder, suffix="):", logit_bias={FILE_SEP: 99})
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert infill(coder, logit_bias=[[FILE_SEP, 99]])["stop_type"] == "eos"


def test_a_long_hole_is_refused_or_truncated_around_its_markers(coder):
    long = {"prompt": "a" * 600, "suffix": "b" * 600}
    assert refusal(coder.post(COMPLETIONS, **long))["code"] == "context_length_exceeded"
    ids = choice_of(coder, truncate_prompt_tokens=8, **long)["prompt_token_ids"]
    assert ids == coder.llm.get_tokenizer().encode("<|fim_prefix|>aaa<|fim_suffix|>b<|fim_middle|>")
    result = infill(coder, input_prefix="a" * 600, allowed_token_ids=[5])
    assert (result["truncated"], result["tokens_evaluated"], result["tokens_predicted"]) == (True, 506, 6)


def test_an_editors_request_is_the_greedy_completion_of_its_prompt(coder):
    extra = [{"text": "x = 1\n", "filename": "x.py", "time": [1, 2]}]
    expected = choice_of(coder, prompt=f"<|file_sep|>x.py\nx = 1\n{IN_A_FILE}", max_tokens=6)
    fields = EDITOR | {"input_prefix": "def ", "prompt": "f(", "input_extra": extra}
    result = infill(coder, return_tokens=True, **fields)
    assert (result["content"], result["tokens"]) == (expected["text"], expected["token_ids"])
    assert (result["stop"], result["stop_type"], result["truncated"]) == (True, "limit", False)
    timings = result["timings"]
    assert timings["cache_n"] + timings["prompt_n"] == result["tokens_evaluated"] == len(expected["prompt_token_ids"])
    chosen = infill(coder, response_fields=["content", "timings/predicted_n", "no/such"], **fields)
    assert chosen == {"content": expected["text"], "timings/predicted_n": 6}


def test_several_suggestions_come_as_a_list_and_end_apart(coder):
    lines = 'start: ("a" | "b\\n") "cccccc"'
    even = {coder.llm.get_tokenizer().convert_tokens_to_ids(letter): 1e6 for letter in "ab"}
    fields = EDITOR | {"n_cmpl": 8, "seed": 0, "n_predict": 20, "n_indent": 1, "grammar": lines, "logit_bias": even}
    results = infill(coder, **fields)
    assert [result["index"] for result in results] == list(range(8))
    assert {(result["content"], result["stop_type"]) for result in results} == {("acccccc", "eos"), ("b\n", "limit")}
    chunks = infill(coder, **fields | {"stream": True})
    for result in results:
        own = [chunk for chunk in chunks if chunk["index"] == result["index"]]
        assert "".join(chunk["content"] for chunk in own) == result["content"]
        assert [chunk.get("stop_type") for chunk in own if chunk["stop"]] == [result["stop_type"]]


def test_no_tokens_only_caches_the_prompt(coder):
    fields = {"input_extra": [{"text": "warm " * 20}], "samplers": []}
    assert infill(coder, n_predict=0, response_fields=[""], **fields) == {}
    result = infill(coder, n_predict=0, **fields)
    assert (result["content"], result["tokens_predicted"]) == ("", 0) and result["timings"]["cache_n"] >= 100


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({"n_indent": 2}, "a\n\t b\n ", "limit"),
        ({"stop": ["b"]}, "a\n\t ", "word"),
        ({"n_indent": 1}, "a\n\t b\n c", "eos"),
    ],
)
def test_a_stream_stops_where_a_whole_reply_does(coder, fields, content, stop_type):
    text = "a\n\t b\n c" + ("" if stop_type == "eos" else "d" * 300)
    fields |= {"grammar": f"start: {json.dumps(text)}", "n_predict": 400}
    if stop_type == "word":  # under a grammar, a stop that cuts it short counts as a limit
        fields["grammar"] = f'start: {json.dumps(content)} "b"?'
        fields["logit_bias"] = {coder.llm.get_tokenizer().convert_tokens_to_ids("b"): 99}
    whole, chunks = infill(coder, **fields), infill(coder, stream=True, **fields)
    assert whole["content"] == "".join(chunk["content"] for chunk in chunks) == content
    assert whole["stop_type"] == chunks[-1]["stop_type"] == stop_type
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    coder.wait_for(running=0)


def test_time_runs_out_only_at_the_end_of_a_line():
    limits = LineLimits(0, most_seconds=1)
    assert [limits.push(*each) for each in [("a\n", 10), ("b\nc", 10.5), ("d", 12), ("e\nf", 12)]] == [
        "a\n",
        "b\nc",
        "d",
        "e\n",
    ]
    assert limits.reached


def test_completion_continues_a_plain_prompt(coder):
    result = infill(coder, "/completion", prompt="Hi", temperature=0)
    assert result["content"] == choice_of(coder, prompt="Hi", max_tokens=6)["text"]
    cuts = [infill(coder, "/completion", prompt="Hi", truncate_prompt_tokens=count)["truncated"] for count in (2, 3)]
    assert cuts == [True, False]


@pytest.mark.parametrize(
    "fields",
    [{"input_suffix": None}, {"samplers": ["top_p", "top_k"]}, {"echo": True}, {"n_probs": 3}, {"input_extra": [{}]}],
)
def test_what_infill_cannot_do_is_refused_by_name(coder, fields):
    assert [refusal(coder.http.post("/infill", json=HOLE | fields))["param"]] == list(fields)


def test_a_suffix_is_not_echoed(coder):
    assert refusal(coder.post(COMPLETIONS, suffix="a", echo=True))["param"] == "suffix"
