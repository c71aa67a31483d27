"""Every family on a GPU. Each start of an engine compiles kernels, so each test has one."""

import pytest

from headlong import LLM
from tests.every_kind import digest, every_kind, lora_targets, negate
from tests.families import MAIN_CASES, save_case
from tests.models.oracle import TOLERANCE, assert_same_logits, compare_logits, generate, load
from tests.tiny import random_prompt, save_byte_tokenizer

SMALL = {"device": "cuda", "threads": None, "kv_cache_tokens": 2048, "max_num_seqs": 8, "max_num_batched_tokens": 100}
PROMPTS = [random_prompt(length, seed=length) for length in (1, 21, 64, 150, 400)]


@pytest.mark.parametrize("name", MAIN_CASES)
def test_logits_and_greedy_tokens(tmp_path, name):
    assert_same_logits(save_case(tmp_path, name), PROMPTS, **SMALL)


@pytest.mark.parametrize(("name", "tolerance"), [("deepseek_v3", 0.5), ("gemma3", 0.15)])
def test_bfloat16_stays_close(tmp_path, name, tolerance):
    """Rounding sends a few tokens to other experts, so the worst rows do not count."""
    outputs = generate(save_case(tmp_path, name), PROMPTS, logits=True, dtype="bfloat16", **SMALL)
    _, gaps = compare_logits(load(tmp_path), outputs)
    assert 1e-4 < gaps.median() < tolerance


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma3"])
def test_every_kind_with_drafts_gets_what_it_gets_on_the_cpu(tmp_path, name):
    folder = save_byte_tokenizer(save_case(tmp_path, name))
    requests, options = every_kind(lora_targets(folder)), {"dtype": "float32", "batched_logits_processor": negate}
    with LLM(folder, device="cpu", threads=1, speculate="off", **options) as llm:
        expected = [digest(output) for output in llm.generate(requests)]
    with LLM(folder, draft_model=folder, num_speculative_tokens=70, **SMALL | options) as llm:
        for output, (choices, numbers) in zip(llm.generate(requests), expected, strict=True):
            assert digest(output) == (choices, pytest.approx(numbers, abs=TOLERANCE))
        assert 100 < llm.stats().accepted_tokens < llm.stats().draft_tokens
