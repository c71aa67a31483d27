"""Models that run through transformers' code, in CUDA graphs."""

import pytest

from headlong import LLM
from tests.any_architecture import assert_matches, save_architecture, save_moe
from tests.every_kind import digest, every_kind, lora_targets, negate
from tests.gpu.test_cuda_families import SMALL
from tests.models.oracle import PROMPTS, TOLERANCE, compare_logits, generate


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox", "opt", "dots1", "minicpm3", "apertus", "gpt_oss"])
def test_logits_and_greedy_tokens(tmp_path, model_type):
    assert_matches(tmp_path, save_architecture(tmp_path, model_type), **SMALL)


def test_experts_with_biases_on_the_cpu(tmp_path):
    assert_matches(tmp_path, save_architecture(tmp_path, "gpt_oss"), cpu_experts=True, **SMALL)


@pytest.mark.parametrize(
    ("model_type", "options", "tolerance"),
    [("cohere2", {}, 0.05), ("dots1", {}, 0.5), ("arcee", {"quantization": "int8", "kv_cache_dtype": "fp8"}, 1.0)],
)
def test_bfloat16_stays_close(tmp_path, model_type, options, tolerance):
    model = save_architecture(tmp_path, model_type)
    outputs = generate(tmp_path, PROMPTS, logits=True, dtype="bfloat16", **SMALL | options)
    assert 1e-4 < compare_logits(model, outputs)[1].median() < tolerance


def test_every_kind_with_drafts_gets_what_it_gets_on_the_cpu(tmp_path):
    folder = save_moe(tmp_path)
    requests, options = every_kind(lora_targets(folder)), {"dtype": "float32", "batched_logits_processor": negate}
    with LLM(folder, device="cpu", threads=1, speculate="off", **options) as llm:
        expected = [digest(output) for output in llm.generate(requests)]
    with LLM(folder, draft_model=folder, num_speculative_tokens=8, **SMALL | options) as llm:
        for output, (choices, numbers) in zip(llm.generate(requests), expected, strict=True):
            assert digest(output) == (choices, pytest.approx(numbers, abs=TOLERANCE))


def test_deterministic_gives_the_same_bits_in_any_batch(tmp_path):
    folder = save_moe(tmp_path)
    requests, options = every_kind(lora_targets(folder))[::3], {"dtype": "bfloat16", "batched_logits_processor": negate}
    with LLM(folder, deterministic=True, enable_prefix_caching=False, **SMALL | options) as llm:
        together = [digest(output) for output in llm.generate(requests)]
        assert [digest(llm.generate(request)[0]) for request in requests] == together
