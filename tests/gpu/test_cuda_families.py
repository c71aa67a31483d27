"""Every family on a GPU. Each start of an engine compiles kernels, so each test has one."""

import random
import time

import pytest
import torch

from headlong import LLM, Request, SamplingParams
from tests.every_kind import digest, every_kind, lora_targets, negate
from tests.families import MAIN_CASES, save_case
from tests.models.oracle import TOLERANCE, assert_same_logits, compare_logits, generate, load
from tests.models.test_fp8_cache import RESCALED, rescale
from tests.models.test_rotary import assert_each_step_matches
from tests.tiny import random_prompt, save_byte_tokenizer

SMALL = {"device": "cuda", "threads": None, "kv_cache_tokens": 2048, "max_num_seqs": 8, "max_num_batched_tokens": 100}
WIDEST_HEADS = "gemma4 with heads of 512, and the usual layers"
PROMPTS = [random_prompt(length, seed=length) for length in (1, 21, 64, 150, 400)]


@pytest.mark.parametrize("name", [*MAIN_CASES, "granite", "lfm2_moe", "glm4_moe_lite", "smollm3", WIDEST_HEADS])
def test_logits_and_greedy_tokens(tmp_path, name):
    changes = {"original_max_position_embeddings": 100} if name == "phi3" else {}  # which no output crosses
    assert_same_logits(save_case(tmp_path, name, **changes), PROMPTS, **SMALL)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("deepseek_v3", 0.5), ("gemma3", 0.15), ("granite", 0.5), ("gpt_oss", 0.5), (WIDEST_HEADS, 0.5)],
)
def test_bfloat16_stays_close(tmp_path, name, tolerance):
    """Rounding sends a few tokens to other experts, so the worst rows do not count."""
    outputs = generate(save_case(tmp_path, name), PROMPTS, logits=True, dtype="bfloat16", **SMALL)
    _, gaps = compare_logits(load(tmp_path), outputs)
    assert 1e-4 < gaps.median() < tolerance


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma3", "qwen3_next", "gpt_oss", "gemma4_small", "muse_glimmer"])
def test_every_kind_with_drafts_gets_what_it_gets_on_the_cpu(tmp_path, name):
    folder = save_byte_tokenizer(save_case(tmp_path, name))
    requests, options = every_kind(lora_targets(folder)), {"dtype": "float32", "batched_logits_processor": negate}
    with LLM(folder, device="cpu", threads=1, speculate="off", **options) as llm:
        expected = [digest(output) for output in llm.generate(requests)]
    with LLM(folder, draft_model=folder, num_speculative_tokens=70, **SMALL | options) as llm:
        for output, (choices, numbers) in zip(llm.generate(requests), expected, strict=True):
            assert digest(output) == (choices, pytest.approx(numbers, abs=TOLERANCE))
        assert 100 < llm.stats().accepted_tokens < llm.stats().draft_tokens


def test_a_sequence_that_outgrows_longropes_short_context_while_steps_overlap(tmp_path):
    model = load(save_case(tmp_path, "phi3", original_max_position_embeddings=70))
    kinds = [{"seed": 1}, {"seed": 2, "n": 2}, {"beam_width": 2, "n": 2}]
    params = [SamplingParams(max_tokens=10, return_generation_logits=True, **kind) for kind in kinds]
    with LLM(tmp_path, dtype="float32", draft_model=tmp_path, num_speculative_tokens=4, **SMALL) as llm:
        for output in llm.generate([random_prompt(66)] * 3, params):
            assert_each_step_matches(model, output)


def test_an_fp8_cache_holds_keys_and_values_far_beyond_the_formats_range(tmp_path):
    def run():
        outputs = generate(
            tmp_path, PROMPTS, logits=True, dtype="bfloat16", kv_cache_dtype="fp8", deterministic=True, **SMALL
        )
        return torch.cat([output.outputs[0].generation_logits for output in outputs])

    save_case(tmp_path, "qwen2")
    plain = run()
    rescale(tmp_path, RESCALED["qwen2"])
    assert torch.equal(run(), plain)


def test_late_processors_change_no_bit_while_steps_overlap(tmp_path):
    folder, draw = save_byte_tokenizer(save_case(tmp_path, "mistral")), random.Random(0)

    def requests(delay):
        def processor(id, logits, tokens, client_id):
            time.sleep(delay * draw.randrange(2))
            logits[tokens[-1]] += 1

        kinds = [{}, {"n": 2}, {"beam_width": 2}, {"regex": "[a-z ]+"}]
        guided = [SamplingParams(max_tokens=20, seed=1, logprobs=1, logits_processor=processor, **k) for k in kinds]
        return [Request(PROMPTS[1], own) for own in (*guided, SamplingParams(max_tokens=400, seed=2))]

    with LLM(folder, deterministic=True, num_speculative_tokens=4, **SMALL) as llm:
        prompt, late = ([output.outputs for output in llm.generate(requests(delay))] for delay in (0, 0.02))
    assert late == prompt


def test_a_deterministic_hybrid_keeps_its_bits_under_chunks_drafts_and_checkpoints(tmp_path):
    folder = save_byte_tokenizer(save_case(tmp_path, "qwen3_5", linear_key_head_dim=128, linear_value_head_dim=128))
    requests = every_kind(lora_targets(folder))
    options = SMALL | {"dtype": "bfloat16", "deterministic": True, "batched_logits_processor": negate}
    with LLM(folder, speculate="off", enable_prefix_caching=False, **options | {"max_num_batched_tokens": 256}) as llm:
        alone = [digest(llm.generate(request)[0]) for request in requests]
    with LLM(folder, draft_model=folder, num_speculative_tokens=20, **options | {"kv_cache_tokens": 2**18}) as llm:
        for _ in range(2):
            assert [digest(output) for output in llm.generate(requests)] == alone
        assert llm.stats().accepted_tokens > 100 and llm.stats().prefix_hit_tokens > 1000
