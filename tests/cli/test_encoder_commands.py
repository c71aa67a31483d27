"""The commands, on encoder-decoders."""

import io
import json

import pytest

from headlong import LLM, Request
from tests.encoder_decoders import save_case
from tests.features.oracle import greedy

ENGINE = ["--device", "cpu", "--threads", 1, "--max-model-len", 32]
GREEDY = ["--temperature", 0, "--max-tokens", 8]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("t5"), "t5")


@pytest.fixture(scope="module")
def expected(t5):
    with LLM(t5, device="cpu", threads=1) as llm:
        outputs = llm.generate([Request("source", greedy(8), decoder_prompt=start) for start in (None, "ab")])
    assert outputs[0].outputs[0].text != outputs[1].outputs[0].text
    return [output.outputs[0] for output in outputs]


def test_one_prompt(command, t5, expected):
    for flags, answer in zip(([], ["--decoder-prompt", "ab"]), expected, strict=True):
        assert command("generate", t5, "--prompt", "source", *flags, *ENGINE, *GREEDY)[:2] == (0, answer.text + "\n")


def test_a_file(command, t5, expected, tmp_path):
    begun = {"prompt": "source", "decoder_prompt": "ab"}
    lines = [
        {"prompt": "source"},
        begun,
        {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": begun},
        {"prompt": "a" * 33},
        {"prompt": "a", "return_encoder_output": True},
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    assert command("generate", t5, "--input", source, "--output", target, *ENGINE, *GREEDY).status == 1
    results = sorted(map(json.loads, target.read_bytes().splitlines()), key=lambda result: result["line"])
    assert [result["outputs"][0]["token_ids"] for result in results[:2]] == [each.token_ids for each in expected]
    assert [result["prompt_tokens"] for result in results[:2]] == [6, 8]
    assert results[2]["response"]["body"]["choices"][0]["text"] == expected[1].text
    assert "33 tokens" in results[3]["error"] and "only in Python" in results[4]["error"]
    assert "each line" in command("generate", t5, "--input", source, "--output", target, "--decoder-prompt", "a").err


@pytest.mark.parametrize(
    ("input_len", "output_len", "cause"), [(32, 31, ""), (33, 1, "input_len"), (1, 32, "output_len")]
)
def test_bench_bounds_the_source_and_the_output_separately(command, t5, input_len, output_len, cause):
    outcome = command("bench", t5, "--input-len", input_len, "--output-len", output_len, "--num-prompts", 2, *ENGINE)
    assert (outcome.status != 0) == bool(cause) and cause in outcome.err
    assert cause or "32 tokens in, 31 out" in outcome.out


def test_chat_does_not_count_the_answer_against_the_source(command, t5, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a" * 19))  # 24 tokens in its template
    assert "Cut off at --max-tokens" in command("chat", t5, *ENGINE, *GREEDY).err


def test_a_speech_model_is_refused(command, tmp_path):
    folder = save_case(tmp_path / "model", "whisper")
    (tmp_path / "in.txt").write_text("a")
    for name, *flags in (
        ["generate", "--prompt", "a"],
        ["generate", "--input", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl"],
        ["chat"],
        ["bench", "--input-len", 1, "--output-len", 1, "--num-prompts", 1],
    ):
        outcome = command(name, folder, *flags, *ENGINE)
        assert outcome.status == 1 and "takes audio" in outcome.err
