"""Text on its way in and out."""

import sys
import threading

import numpy as np

from headlong import Request, SamplingParams
from headlong.inputs.text.tokenizer import Tokenizer
from tests.api.test_async_llm import collect, run
from tests.server.harness import CHAT, events, refusal
from tests.server.tgi.clients import generate, stream

RARE = {"type": "regex", "value": "🦒龘"}


def pieces(news):
    return [event["token"]["text"] for event in news if not event["token"]["special"]]


def test_a_character_of_several_tokens_is_streamed_whole(api):
    """https://github.com/NVIDIA/TensorRT-LLM/issues/2595"""
    news = stream(api, "Say:", max_new_tokens=20, grammar=RARE)
    assert len(pieces(news)) > 2
    assert "".join(pieces(news)) == news[-1]["generated_text"] == "🦒龘"


def test_an_output_cut_inside_a_character_is_the_same_streamed_and_whole(api):
    [event] = stream(api, "Say:", max_new_tokens=1, grammar=RARE)
    whole = generate(api, "Say:", max_new_tokens=1, grammar=RARE)
    assert event["generated_text"] == whole["generated_text"] == ""
    assert [event["token"]] == whole["details"]["tokens"]


def test_a_stop_string_from_numpy_reaches_the_engines_process(api):
    params = SamplingParams(regex="123", stop=list(np.array(["2"])))
    [output] = run(collect(api.llm.generate(Request("a", params))))
    assert (output.outputs[0].text, output.outputs[0].stop_reason) == ("1", "2")


def test_a_refusal_is_never_hidden_in_a_stream(api):
    """https://github.com/huggingface/text-generation-inference/issues/1896"""
    assert refusal(api.post(CHAT, stream=True, top_p=-1))["param"] == "top_p"
    assert events(api.post(CHAT, stream=True, top_p=1))[-1]["choices"][0]["finish_reason"] == "length"


def test_other_threads_run_while_a_huge_prompt_is_tokenized(smol_model):
    """https://github.com/vllm-project/vllm/issues/24910

    With forced switches off, this thread gets its turn early only if the tokenizer gives up the GIL.
    """
    tokenizer, encoded, interval = Tokenizer.load(smol_model), [], sys.getswitchinterval()
    worker = threading.Thread(target=lambda: encoded.extend(tokenizer.encode("word " * 300_000)))
    sys.setswitchinterval(1000)
    try:
        worker.start()
        assert not encoded
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert len(encoded) >= 300_000
