"""Requests that are at fault themselves, whether that shows at once or only as they run."""

import pytest

from headlong import LLM, SamplingParams
from tests.faults.harness import only_error
from tests.server.harness import CHAT, COMPLETIONS, events, refusal
from tests.server.test_refusals import BROKEN_SCHEMA
from tests.server.tgi.clients import body, complaint, generate, stream

BANNED = {"regex": "12", "bad_words": ["2"]}
UNSPELLABLE = "1\x04"  # the vocabulary lacks that byte
OUTGROWING = 'start: "1" "2" wide\nwide: ' + " | ".join(f'"b" "{n}"' for n in range(9000))
DEAD_ENDS = {
    "bans": (BANNED, "leave no token"),
    "bans on samples": (BANNED | {"n": 2, "temperature": 1}, "leave no token"),
    "bans on beams": (BANNED | {"beam_width": 2}, "leave no token"),
    "a missing byte": ({"regex": UNSPELLABLE}, "no text fits it"),
    "a grammar that outgrows its parser": ({"grammar": OUTGROWING}, "max is 8192"),
}


def regex(value):
    return {"type": "regex", "value": value}


def test_a_broken_grammar_gives_no_text_even_after_a_sound_one(api):
    """https://github.com/ggml-org/llama.cpp/issues/19051"""
    with api.bystander():
        assert generate(api, grammar=regex("12"))["generated_text"] == "12"
        assert "does not compile" in complaint(api.http.post("/generate", json=body(grammar=regex("("))))
        broken = {"type": "json_schema", "json_schema": {"name": "a", "schema": BROKEN_SCHEMA}}
        assert "does not compile" in refusal(api.post(CHAT, response_format=broken))["message"]


def test_an_unknown_adapter_is_named_and_not_replaced_by_the_model(api):
    """https://github.com/huggingface/text-generation-inference/issues/2505"""
    assert "'nope'" in complaint(api.http.post("/generate", json=body(adapter_id="nope")))


@pytest.mark.parametrize("name", DEAD_ENDS)
def test_a_dead_end_is_the_callers_fault(api, name):
    fields, cause = DEAD_ENDS[name]
    with api.bystander():
        error = refusal(api.post(COMPLETIONS, **fields))
        assert (error["type"], error["code"]) == ("invalid_request_error", "dead_end") and cause in error["message"]
        assert only_error(events(api.post(CHAT, stream=True, **fields))) == error


def test_a_dead_end_is_a_validation_error_on_tgis_routes(api):
    message = complaint(api.http.post("/generate", json=body(grammar=regex(UNSPELLABLE))))
    news = stream(api, grammar=regex(UNSPELLABLE))
    assert (news[0]["token"]["text"], only_error(news), news[-1]["error_type"]) == ("1", message, "validation")


def test_an_output_says_whose_fault_its_error_is(tiny_model):
    params = [{}, BANNED, {"logits_processor": lambda *_: 1 / 0}]
    with LLM(tiny_model, device="cpu", threads=1) as llm:
        outputs = llm.generate(["a"] * 3, [SamplingParams(max_tokens=4, **each) for each in params])
    assert [output.fault for output in outputs] == [None, "request", "processor"]
