import io
import json
from unittest.mock import ANY

import openai
import pytest

from headlong import LLM, AsyncLLM, SamplingParams
from tests.cli.adapters import save_adapter
from tests.faults.harness import engine_in_a_thread
from tests.tiny import edit_json


@pytest.fixture
def llm(model):
    with LLM(model, load_format="dummy", device="cpu", threads=1) as llm:
        yield llm


@pytest.fixture
def run_file(command, tiny, tmp_path):
    """Returns the command's outcome, and its results in input order."""

    def run(lines, *flags):
        source, target = tmp_path / "in", tmp_path / "out.jsonl"
        source.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
        with engine_in_a_thread():
            outcome = command("generate", *tiny, "--input", source, "--output", target, *flags)
        return outcome, sorted(map(json.loads, target.read_bytes().splitlines()), key=lambda result: result["line"])

    return run


def test_a_prompt_streams_what_the_library_generates(command, tiny, llm):
    [expected] = llm.generate("Hello", SamplingParams(max_tokens=20, temperature=0.7, top_k=40, seed=3))
    flags = ["--max-tokens", 20, "--temperature", 0.7, "--top-k", 40, "--seed", 3]
    assert command("generate", *tiny, "--prompt", "Hello", *flags)[:2] == (0, expected.outputs[0].text + "\n")


def test_the_result_format(run_file, llm):
    [expected] = llm.generate("Hello", SamplingParams(max_tokens=5, seed=1))
    outcome, results = run_file(["", "Hello"], "--max-tokens", 5, "--seed", 1)
    text, token_ids = expected.outputs[0].text, expected.outputs[0].token_ids
    completion = {"text": text, "token_ids": token_ids, "finish_reason": "length", "stop_reason": None}
    assert outcome[:2] == (0, "")
    stamp = {"version": 1, "setup": ANY, "input": ANY, "line": 2}
    assert results == [stamp | {"id": None, "outputs": [completion], "prompt_tokens": 5, "error": None}]


def test_three_kinds_of_prompt(run_file, llm):
    rendered = "u:Hi;a:"
    lines = [
        {"id": "text", "prompt": rendered},
        {"id": 0, "prompt_token_ids": llm.get_tokenizer().encode(rendered), "prompt": None},
        {"id": {"a": [1]}, "messages": [{"role": "user", "content": "Hi"}]},
    ]
    _, results = run_file(lines, "--max-tokens", 5, "--seed", 1)
    assert [result["id"] for result in results] == [line["id"] for line in lines]
    assert [result["prompt_tokens"] for result in results] == [len(rendered)] * 3
    assert results[0]["outputs"] == results[1]["outputs"] == results[2]["outputs"]


@pytest.mark.parametrize(
    ("lines", "place"),
    [
        (["ID;Prompt;Max tokens;Notes", 'a;"Hi', 'there";3;x', ";;;", "b;Ho;many;"], "row 4"),
        (
            ['[{"id": "a", "prompt": "Hi\\nthere",', '"max_tokens": 3}, {"prompt": "Ho", "max_tokens": "many"}]'],
            "item 2",
        ),
    ],
)
def test_tables_and_arrays_are_answered_as_lines_are(run_file, llm, lines, place):
    [expected] = llm.generate("Hi\nthere", SamplingParams(max_tokens=3, seed=1))
    outcome, (good, bad) = run_file(lines, "--seed", 1, "--input-format", "csv" if "row" in place else "json")
    assert (good["id"], good["outputs"][0]["token_ids"]) == ("a", expected.outputs[0].token_ids)
    assert f"{place}: max_tokens must be an integer" in outcome.err and place.endswith(str(bad["line"]))


def test_a_line_overrides_the_flags(run_file):
    lines = [{"prompt": "a", "max_tokens": None}, {"prompt": "a", "max_tokens": 2, "logprobs": 3, "temperature": 0}]
    _, results = run_file(lines, "--max-tokens", 4)
    plain, own = (result["outputs"][0] for result in results)
    assert (len(plain["token_ids"]), len(own["token_ids"])) == (4, 2)
    assert [position[0]["token_id"] for position in own["logprobs"]] == own["token_ids"]
    assert [entry["rank"] for entry in own["logprobs"][0]] == [1, 2, 3]


def test_flags_and_lines_override_single_settings_of_the_generation_config(run_file, command, tiny, model, llm):
    def expect(**changes):
        params = SamplingParams(**{"temperature": 0.5, "top_k": 9, "max_tokens": 12, "seed": 1} | changes)
        return llm.generate("Hi", params)[0].outputs[0]

    expected = [expect(), expect(top_k=3), expect(top_k=3, temperature=0), expect(top_k=3)]
    assert len({each.text for each in expected}) == 3
    (model / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 9, "max_new_tokens": 12}')
    assert command("generate", *tiny, "--prompt", "Hi", "--seed", 1).out == expected[0].text + "\n"
    lines = [{"prompt": "Hi", "top_k": 9}, {"prompt": "Hi"}, {"prompt": "Hi", "temperature": 0}]
    _, results = run_file([*lines, openai_line("a", prompt="Hi")], "--seed", 1, "--top-k", 3)
    texts = [(each.get("outputs") or each["response"]["body"]["choices"])[0]["text"] for each in results]
    assert texts == [each.text for each in expected]


def test_a_chat_line_gets_the_prompt_and_the_settings_that_the_server_gives(run_file, model, tmp_path):
    edit_json(model / "config.json", max_position_embeddings=2048)
    adapter = save_adapter(tmp_path / "a", 64)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    (adapter / "generation_config.json").write_text('{"max_new_tokens": 2}')
    (model / "generation_config.json").write_text('{"max_new_tokens": 40}')
    ask, tool = {"role": "user", "content": "Hi"}, {"type": "function", "function": {"name": "look_up"}}
    bodies = [
        {"messages": [ask], "tools": [tool]},
        {"messages": [ask], "model": "a"},
        {
            "messages": [ask, {"role": "assistant", "content": '{"town": "Li'}],
            "json_schema": {"const": {"town": "Lima"}},
        },
    ]
    lines = [*bodies, *(openai_line("a", "/v1/chat/completions", **body) for body in bodies)]
    outcome, results = run_file(lines, "--lora-modules", f"a={adapter}", "--temperature", 0)
    assert outcome.status == 0
    for ours, theirs in zip(results[:3], results[3:], strict=True):
        usage = theirs["response"]["body"]["usage"]
        counts = ours["prompt_tokens"], len(ours["outputs"][0]["token_ids"])
        assert counts == (usage["prompt_tokens"], usage["completion_tokens"])
    tools, adapted, continued = results[:3]
    assert tools["prompt_tokens"] > len("u:Hi;a:look_up")
    assert (adapted["prompt_tokens"], len(adapted["outputs"][0]["token_ids"])) == (len("Hi!"), 2)
    assert json.loads('{"town": "Li' + continued["outputs"][0]["text"]) == {"town": "Lima"}


def test_a_lines_own_data_is_ignored(run_file):
    _, (plain, other) = run_file([{"prompt": "a"}, {"prompt": "a", "speed": 1, "url": "b"}], "--temperature", 0)
    assert plain["outputs"] == other["outputs"] != []


def test_each_option_gives_what_the_library_gives(run_file, llm):
    options = [
        {"n": 3},
        {"n": 2, "best_of": 5},
        {"n": 2, "beam_width": 3, "length_penalty": 2.0, "early_stopping": "never"},
        {"logit_bias": {"7": 50}, "no_repeat_ngram_size": 2},
        {"logit_bias": {"7": 50, "8": 40}, "bad_words": [[7, 7]], "stop_words": [[8, 7]]},
        {"embedding_bias": [50.0, *[0] * 255], "end_id": 0, "min_tokens": 2},
        {"repetition_penalty": 0.01, "presence_penalty": -9, "frequency_penalty": -9},
        {"json_schema": {"const": 1.5}},
        {"regex": "[0-9]+"},
        {"grammar": 'start: "ab"'},
        {"choices": ["yes", "no"]},
        {"exclude_input_from_output": False, "return_context_logits": False},
        {},
    ]
    outcome, results = run_file([{"prompt": "Hi", **each} for each in options], "--max-tokens", 6, "--seed", 1)
    expected = llm.generate(["Hi"] * len(options), [SamplingParams(max_tokens=6, seed=1, **each) for each in options])
    written = [[output["token_ids"] for output in result["outputs"]] for result in results]
    assert outcome.status == 0
    assert written == [[output.token_ids for output in result.outputs] for result in expected]
    assert len(set(map(str, written))) == len(options)


def test_a_prompt_can_be_scored_alone(run_file, llm):
    _, [result] = run_file([{"prompt_token_ids": [5, 6, 7], "prompt_logprobs": 0, "max_tokens": 0}])
    [expected] = llm.generate([5, 6, 7], SamplingParams(prompt_logprobs=0, max_tokens=0))
    first, _, [last] = result["prompt_logprobs"]
    assert (first, result["outputs"][0]["token_ids"]) == (None, [])
    entry = expected.prompt_logprobs[2][7]
    assert last == {"token_id": 7, "logprob": entry.logprob, "rank": entry.rank}


def test_a_line_names_a_registered_adapter_and_never_a_path(run_file, llm, model, tmp_path):
    a, b = (str(save_adapter(tmp_path / str(seed), 64, seed)) for seed in (1, 2))
    lines = [{"prompt": "Hi", "model": name} for name in (None, "b", str(model), a)]
    flags = ["--lora-modules", f"a={a}", f"b={b}", "--lora", "a", "--max-cpu-loras", 1]
    _, (*results, by_path) = run_file(lines, *flags, "--max-tokens", 8, "--temperature", 0)
    expected = llm.generate(["Hi"] * 3, SamplingParams(max_tokens=8, temperature=0), lora_request=[a, b, None])
    written = [result["outputs"][0]["token_ids"] for result in results]
    assert written == [result.outputs[0].token_ids for result in expected]
    assert len(set(map(tuple, written))) == 3
    assert by_path["error"].startswith("model must be")


@pytest.mark.parametrize("arguments", [("generate", "--prompt", "Hi"), ("chat",)])
def test_the_lora_flag_chooses_an_adapter(command, tiny, tmp_path, monkeypatch, arguments):
    def answer(*flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        return command(*arguments, *tiny, "--max-tokens", 16, "--temperature", 0, *flags)[:2]

    modules = ["--lora-modules", f"a={save_adapter(tmp_path / 'a', 64)}"]
    plain, adapted = answer(), answer(*modules, "--lora", "a")
    assert answer(*modules) == plain != adapted
    assert adapted[0] == 0


def openai_line(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def test_openai_lines_get_openai_results(run_file, llm, tmp_path):
    chat, adapter = [{"role": "user", "content": "Hi"}], str(save_adapter(tmp_path / "a", 64))
    lines = [
        openai_line("chat", "/v1/chat/completions", model="gpt", messages=chat, max_completion_tokens=7.0),
        openai_line("text", prompt=["u:Hi;a:"] * 3),
        {"prompt": "u:Hi;a:"},
    ]
    flags = ["--served-model-name", "gpt", "--lora-modules", f"a={adapter}", "--lora", "a", "--max-tokens", 5]
    outcome, (first, second, ours) = run_file(lines, *flags, "--temperature", 0, "--max-num-seqs", 1)
    params = [SamplingParams(max_tokens=count, temperature=0) for count in (7, 5)]
    plain, adapted = (
        each.outputs[0].text for each in llm.generate(["u:Hi;a:"] * 2, params, lora_request=[None, adapter])
    )
    response = {"status_code": 200, "request_id": ANY, "body": ANY}
    stamp = {"version": 1, "setup": ours["setup"], "input": ANY, "line": 1}
    assert outcome.status == 0
    assert first == stamp | {"id": ANY, "custom_id": "chat", "response": response, "error": None}
    assert openai.types.chat.ChatCompletion(**first["response"]["body"]).choices[0].message.content == plain
    assert [choice["text"] for choice in second["response"]["body"]["choices"]] == [adapted] * 3
    assert ours["outputs"][0]["text"] == adapted


def test_a_body_overrides_a_flag_under_another_name_and_may_have_a_long_reply(run_file):
    lines = [
        openai_line("a", prompt="Hi", n_predict=5, random_seed=2, priority=-1),
        openai_line("b", prompt="Hi", max_tokens=120, n=32, logprobs=20),
        openai_line("c", prompt="Hi", options={"num_predict": 5, "seed": 2}),
    ]
    outcome, (short, long, inner) = run_file(lines, "--max-tokens", 2, "--seed", 1)
    assert (outcome.status, short["response"]["body"]["usage"]["completion_tokens"]) == (0, 5)
    assert inner["response"]["body"]["choices"] == short["response"]["body"]["choices"]
    assert len(json.dumps(long)) > 2**20


def test_bad_openai_lines_keep_their_form(run_file):
    good = openai_line("a", prompt="Hi")
    bad = [
        ('{"custom_id": "a", ', None, "not a JSON object"),
        (good | {"custom_id": None}, None, "custom_id is required"),
        (good | {"method": "GET"}, None, "method must be POST"),
        (good | {"url": "/v1/moderations"}, None, "url must be"),
        (good | {"body": []}, None, "body must be"),
        (good | {"max_tokens": 1}, None, "'max_tokens' is not a field"),
        (openai_line("a", prompt="Hi", stream=True), None, "stream is not supported"),
        (openai_line("a", prompt=["Hi"] * 4), None, "too many for --max-queued-requests"),
        (openai_line("a", prompt=[[1], [2], [999]]), 400, "outside the vocabulary"),
        (openai_line("a", prompt="Hi", model="gpt"), 404, "'gpt' is not served"),
    ]
    lines = [*(line for line, _, _ in bad[:-1]), openai_line("b", prompt=["Hi"] * 3), bad[-1][0]]
    outcome, results = run_file(lines, "--max-num-seqs", 1, "--max-queued-requests", 2)
    assert (outcome.status, results.pop(-2)["response"]["status_code"]) == (1, 200)
    for result, (_, status, problem) in zip(results, bad, strict=True):
        assert (result["response"] and result["response"]["status_code"]) == status
        message = (result["error"] or result["response"]["body"]["error"])["message"]
        assert problem in message
        assert f"line {result['line']}: {message}\n" in outcome.err


def test_whole_numbers_may_have_a_point_unless_digits_were_lost(run_file):
    lines = [{"prompt_token_ids": [1.0, 2.0], "max_tokens": 3.0}, {"prompt": "a", "seed": 2.0**60}]
    _, (exact, rounded) = run_file(lines)
    assert (exact["prompt_tokens"], len(exact["outputs"][0]["token_ids"])) == (2, 3)
    assert "seed must be an integer" in rounded["error"]


def test_bad_lines_are_reported_and_the_rest_run(run_file):
    bad = [
        ('{"prompt": "a"', "not a JSON object"),
        ('{"prompt": "é", "seed": NaN}', "at 'NaN}'"),
        ({"id": 7}, "exactly one of"),
        ('["a"]', "not a JSON object"),
        ({"prompt": "a", "messages": []}, "exactly one of"),
        ({"prompt": "a", "max_token": 1}, "did you mean max_tokens"),
        ({"prompt": "a", "temperature": "hot"}, "temperature must be"),
        ({"prompt": [1]}, "prompt must be a string"),
        ({"prompt_token_ids": "12"}, "must be a list"),
        ({"prompt_token_ids": [256]}, "outside the vocabulary"),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": "a" * 128}, "max_model_len=128"),
        ({"messages": "Hi"}, "messages must be"),
        ({"prompt": "a", "regex": "("}, "regex does not compile"),
        ({"prompt": "a", "max_new_tokens": 1}, "did you mean max_tokens"),
        ({"prompt": "a", "logprob_token_ids": [1]}, "is not a supported field"),
        ({"prompt": "a", "tools": [{}]}, "tools goes with messages"),
        ({"messages": [{"role": "user", "content": "a"}], "tool_prompt": 5}, "tool_prompt is malformed"),
        ({"prompt": "a", "model": ["x"]}, "model must be"),
        ({"prompt": "a", "lora": "x"}, "'lora' is not a supported field"),
        ({"prompt": "a", "logits_processor": []}, "logits_processor is supported only in Python"),
        ({"prompt": "a", "apply_batched_logits_processor": True}, "processor is supported only in Python"),
        ({"prompt": "a", "return_context_logits": True}, "return_context_logits is supported only"),
        ({"prompt": "a", "return_generation_logits": True}, "return_generation_logits is supported only"),
    ]
    outcome, results = run_file([{"prompt": "a"}, *(line for line, _ in bad), {"prompt": "b"}], "--max-tokens", 1)
    first, *refused, last = results
    assert outcome.status == 1
    assert (first["error"], last["error"], refused[2]["id"]) == (None, None, 7)
    for number, (result, (_, problem)) in enumerate(zip(refused, bad, strict=True), start=2):
        assert problem in result["error"]
        assert f"line {number}: {result['error']}\n" in outcome.err
    assert f"2 completed and {len(bad)} failed" in outcome.err


@pytest.mark.parametrize("queue", [0, 1000])
def test_a_file_longer_than_the_queue(run_file, queue):
    flags = ["--max-tokens", 2, "--max-num-seqs", 2, "--max-queued-requests", queue]
    outcome, results = run_file([f"prompt {number}" for number in range(100)], *flags)
    assert outcome.status == 0
    assert [result["line"] for result in results] == list(range(1, 101))


def test_results_are_on_disk_before_the_file_is_read_to_its_end(run_file, monkeypatch, tmp_path):
    submit, on_disk = AsyncLLM.submit, []

    def watch(self, request):
        on_disk.append((tmp_path / "out.jsonl").read_bytes().count(b"\n"))
        return submit(self, request)

    monkeypatch.setattr(AsyncLLM, "submit", watch)
    run_file(["a"] * 20, "--max-tokens", 1, "--max-num-seqs", 1)
    assert on_disk[-1] >= 15


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--input in.txt", "--input needs --output"),
        ("--prompt a --output new.jsonl", "go with --input"),
        ("--input absent.txt --output new.jsonl", "absent.txt: No such file"),
        ("--input in.txt --output absent/new.jsonl", "absent/new.jsonl: No such file"),
        ("--input in.txt --output kept.jsonl", "is not empty"),
        ("--input in.txt --output link.txt", "is the input file"),
        ("--input in.txt --output new.jsonl --input-encoding ansi-x", "not a known text encoding"),
        ("--input in.txt --output new.jsonl --top-p 2", "top_p must be"),
        ("--input in.txt --output new.jsonl --lora a", "--lora a is not one of"),
        ("--input in.txt --output new.jsonl --served-model-name a --lora-modules a=b", "the model's own name"),
        ("--input in.txt --output new.jsonl --threads 0", "threads=0"),
    ],
)
def test_mistakes_show_before_the_model_is_looked_for(command, tmp_path, monkeypatch, flags, problem):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("a\n")
    (tmp_path / "kept.jsonl").write_text("earlier results\n")
    (tmp_path / "link.txt").symlink_to("in.txt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, err = command("generate", tmp_path / "no-model", *flags.split())
    assert (status, err.count("\n")) == (1, 1)
    assert problem in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_empty_output_file_may_be_used(run_file, tmp_path):
    (tmp_path / "out.jsonl").touch()
    outcome, results = run_file(["a"], "--max-tokens", 1)
    assert (outcome.status, len(results)) == (0, 1)


def test_overflow_has_its_code_in_both_forms(run_file):
    text = "a " * 50_000
    chat = {"messages": [{"role": "user", "content": text}]}
    openai_line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat}
    _, (*own, theirs) = run_file([{"prompt": text}, chat, openai_line])
    error = theirs["response"]["body"]["error"]
    for code, message in [*((each["error_code"], each["error"]) for each in own), (error["code"], error["message"])]:
        assert code == "context_length_exceeded" and "more than 128 tokens" in message
        assert "This model's maximum context length is 128 tokens" in message
