"""Numbers that go wrong without a sound."""

import pytest
import transformers

from headlong import LLM, SamplingParams
from tests.faults.harness import engine_in_a_thread, only_error
from tests.server.harness import COMPLETIONS, events, refusal, serve_in_thread
from tests.server.tgi.clients import body, complaint, stream
from tests.tiny import edit_json, random_prompt, save_lora

CACHE_TOKENS = 160
WAYS = {
    "greedy": {},
    "samples": {"n": 2, "temperature": 1, "top_p": 0.9},
    "best of": {"best_of": 2, "temperature": 1},
    "beams": {"beam_width": 2},
    "grammar": {"regex": "a+"},
    "draft": {"draft_tokens": [1, 2]},
    "scoring": {"echo": True, "logprobs": 1, "max_tokens": 0},
}


@pytest.fixture(scope="module")
def api(tiny_model, tmp_path_factory):
    """Its adapter "bad" overflows in every layer, and one long prompt fills its cache."""
    folder = tmp_path_factory.mktemp("overflowing")
    save_lora(transformers.AutoModelForCausalLM.from_pretrained(tiny_model), folder, deviation=1e25)
    options = {"threads": 1, "kv_cache_tokens": CACHE_TOKENS, "lora_modules": {"bad": folder}}
    with engine_in_a_thread(), serve_in_thread(tiny_model, **options) as api:
        yield api


@pytest.mark.parametrize("way", WAYS)
def test_nan_from_an_adapter_fails_its_request_and_spoils_no_page(api, way):
    """https://github.com/vllm-project/vllm/pull/35219"""
    usual = api.complete(logprobs=1).choices
    doomed = {"model": "bad", "prompt": random_prompt(CACHE_TOKENS - 20)} | WAYS[way]
    hits = api.llm.stats().prefix_hit_tokens
    error = refusal(api.post(COMPLETIONS, **doomed), 500)
    assert "NaN" in error["message"]
    if way != "best of":  # which cannot be streamed
        assert only_error(events(api.post(COMPLETIONS, stream=True, **doomed))) == error
    assert (api.llm.stats().prefix_hit_tokens, api.llm.stats().used_pages) == (hits, 0)
    assert api.complete(logprobs=1).choices == usual
    assert api.http.get("/health").status_code == 200


def test_nan_from_an_adapter_is_a_generation_error_on_tgis_routes(api):
    message = complaint(api.http.post("/generate", json=body(adapter_id="bad")), 424, "generation")
    assert "NaN" in message and only_error(stream(api, adapter_id="bad")) == message


def test_both_spellings_of_a_config_give_the_same_scores(tiny_copy):
    """https://github.com/sgl-project/sglang/pull/26187"""

    def scores(**settings):
        edit_json(tiny_copy / "config.json", drop=["rope_parameters", "rope_theta", "dtype", "torch_dtype"], **settings)
        with LLM(tiny_copy, device="cpu", threads=1) as llm:
            [output] = llm.generate([random_prompt(500)], SamplingParams(max_tokens=0, prompt_logprobs=0))
        return output.prompt_logprobs

    older = scores(rope_theta=100_000, torch_dtype="float32")
    assert scores(rope_parameters={"rope_type": "default", "rope_theta": 100_000}, dtype="float32") == older
    assert scores(dtype="float32") != older
