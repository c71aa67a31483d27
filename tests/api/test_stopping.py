"""Where a real model's output ends, and what text it keeps."""

import pytest

from headlong import LLM, Executor, Request, SamplingParams

PROMPT = "one, two, three,"  # goes on " four", ",", " five", ",", " six"
COMMA = 28


@pytest.fixture(scope="module")
def counter(smol_model):
    with Executor(smol_model, device="cpu", threads=1) as executor:
        yield executor


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("params", "text", "num_tokens", "stop_reason"),
    [
        ({"stop": ", five"}, " four", 3, ", five"),
        ({"stop": ["six", "iv"]}, " four, f", 3, "iv"),
        ({"stop": "iv", "include_stop_str_in_output": True}, " four, fiv", 3, "iv"),
        ({"stop": "six"}, " four, five, ", 5, "six"),
        ({"stop": ["two", ", four", " sixty"]}, " four, five, six", 5, None),
        ({"stop_token_ids": [COMMA], "stop": " fourth"}, " four", 2, COMMA),
        ({"stop_token_ids": [COMMA], "include_stop_str_in_output": True}, " four,", 2, COMMA),
    ],
)
def test_stops(counter, streaming, params, text, num_tokens, stop_reason):
    counter.submit(Request(PROMPT, SamplingParams(max_tokens=5, temperature=0, **params), streaming=streaming))
    pieces = [update.outputs[0] for updates in iter(counter.pull, []) for update in updates]
    assert "".join(piece.text for piece in pieces) == text
    assert sum(len(piece.token_ids) for piece in pieces) == num_tokens
    assert (pieces[-1].finish_reason, pieces[-1].stop_reason) == ("stop" if stop_reason else "length", stop_reason)


def test_a_chat_ends_at_its_eos_which_is_in_the_ids_and_not_in_the_text(smol_model):
    question = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    with LLM(smol_model, device="cpu", threads=1) as llm:
        [answer] = llm.chat(question, SamplingParams(max_tokens=64, temperature=0, skip_special_tokens=False))[
            0
        ].outputs
    assert (answer.finish_reason, answer.stop_reason, answer.token_ids[-1]) == ("stop", None, 2)
    assert "Paris" in answer.text and "<|im_end|>" not in answer.text
