"""Encoder-decoders on a GPU. Each start of an engine compiles kernels, so each test has one."""

import pytest
import torch

from headlong import LLM, SamplingParams
from tests.encoder_decoders import (
    MAIN_CASES,
    TIMED,
    gaps,
    largest_gap,
    load,
    make_request,
    save_case,
    save_overflowing_t5,
    scored,
    search,
    timestamp_rules,
    tokens_of,
)
from tests.models.oracle import TOLERANCE
from tests.tiny import save_lora

SMALL = {"device": "cuda", "kv_cache_tokens": 4096, "max_num_seqs": 16, "max_num_batched_tokens": 100}
SHAPES = [(1, 0), (21, 70), (64, 0), (150, 3), (400, 0)]  # of the source and the decoder's prompt


@pytest.mark.parametrize("name", MAIN_CASES)
def test_one_batch_with_beams_drafts_and_an_adapter_equals_transformers(tmp_path, name):
    model = load(folder := save_case(tmp_path / "model", name))
    tuned = save_lora(model, tmp_path / "lora", task_type=None, deviation=0.05)
    plain = [make_request(name, scored(), *shape) for shape in SHAPES]
    adapted = [make_request(name, scored(), *shape, lora=tmp_path / "lora") for shape in SHAPES[1:3]]
    beams = [make_request(name, SamplingParams(max_tokens=20, beam_width=3, n=3), *shape) for shape in SHAPES[1:4]]
    trees = [make_request(name, scored(80, speculate="lookahead"), 33)]
    requests = [*plain, *beams, *trees]
    drafting = {"draft_model": folder, "num_speculative_tokens": 12}
    with LLM(folder, dtype="float32", **SMALL | drafting) as llm:
        outputs = llm.generate([*requests, *adapted])
        assert llm.stats().accepted_tokens > 50
        [again] = llm.generate(beams[2])
        assert again.num_cached_tokens >= 64
        assert tokens_of(again) == search(model, beams[2])
        if name == "whisper":
            timed = make_request(name, scored())
            timed.prompt = TIMED
            assert tokens_of(llm.generate(timed)[0]) == search(model, timed, **timestamp_rules(model, TIMED))
    for request, output in zip(requests, outputs, strict=False):
        assert request.params.beam_width > 1 or largest_gap(model, request, output) < TOLERANCE
        assert tokens_of(output) == search(model, request)
    for request, output in zip(adapted, outputs[len(requests) :], strict=True):
        assert largest_gap(tuned, request, output) < TOLERANCE < largest_gap(model, request, output) / 30


def test_t5_does_not_overflow_float16(tmp_path):
    model, peaks = load(save_overflowing_t5(tmp_path)), []
    for stack in (model.encoder, model.decoder):
        stack.block[0].layer[-1].DenseReluDense.register_forward_hook(lambda *call: peaks.append(call[2].abs().max()))
    requests = [make_request("t5", scored(), *shape) for shape in SHAPES]
    with LLM(tmp_path, dtype="float16", **SMALL) as llm:
        outputs = llm.generate(requests)
    assert [output.error for output in outputs] == [None] * len(requests)
    found = torch.cat([gaps(model, *pair) for pair in zip(requests, outputs, strict=True)])
    assert min(peaks) > 65504
    assert 1e-5 < found.median() < 0.15 and found.max() < 1
