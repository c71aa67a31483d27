"""Adapters that change the embeddings, the head, norms, the vocabulary and routed experts, beside CUDA graphs."""

import dataclasses

import pytest
import torch

from headlong import LLM, Request, SamplingParams
from tests.families import save_case
from tests.features.oracle import gap_to, greedy
from tests.models.oracle import load
from tests.models.test_expert_adapters import ADAPTERS, assert_same_as_peft
from tests.tiny import random_prompt, save_lora, save_tuned

VOCAB = 8000  # with added tokens, a row of logits is cut into more parts
SMALL = {"device": "cuda", "max_model_len": 256, "kv_cache_tokens": 2048, "max_num_seqs": 8}
WIDE = {"vocab_size": VOCAB, "hidden_size": 256, "intermediate_size": 512}
BOTH, NORMS = ["embed_tokens", "lm_head"], ["input_layernorm", "q_norm", "k_norm", "kv_a_layernorm", "norm"]
SETTINGS = [
    {"target_modules": [*BOTH, "o_proj"], "use_dora": True},
    {"target_modules": ["o_proj"], "modules_to_save": BOTH + NORMS, "vocab_size": VOCAB + 700},
    {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"], "vocab_size": VOCAB - 30},
    {"target_modules": ["o_proj"], "trainable_token_indices": [3, VOCAB, VOCAB + 1], "vocab_size": VOCAB + 2},
]


@pytest.fixture(scope="module", params=["qwen3", "gemma2", "deepseek_v3"])
def case(request, tmp_path_factory):
    """A folder, and for the model itself and for each adapter: PEFT's model, its folder and a prompt."""
    root = tmp_path_factory.mktemp("adapters")
    model = load(folder := save_case(root / "model", request.param, **WIDE))
    kinds = [(model, None, random_prompt(70))]
    for seed, settings in enumerate(SETTINGS):
        prompt = [3, *random_prompt(70), settings.get("vocab_size", VOCAB) - 1]
        kinds.append((save_tuned(model, root / str(seed), seed=seed, **settings), root / str(seed), prompt))
    return folder, kinds


def test_a_mixed_batch_equals_peft(case):
    folder, kinds = case
    params = greedy(12, return_generation_logits=True)
    with LLM(folder, dtype="float32", max_loras=2, max_num_batched_tokens=64, **SMALL) as llm:
        outputs = llm.generate([Request(prompt, params, lora=lora) for _, lora, prompt in kinds * 2])
    for (model, _, prompt), output in zip(kinds * 2, outputs, strict=True):
        assert gap_to(model, prompt, output.outputs[0]) < 5e-3


def test_each_request_keeps_its_bits_in_a_mixed_batch(case):
    folder, kinds = case
    sampled = SamplingParams(max_tokens=24, temperature=2, top_p=0.9, repetition_penalty=1.2, logprobs=3, seed=0)
    variants = sampled, dataclasses.replace(sampled, beam_width=2)
    requests = [Request(prompt, params, lora=lora) for params in variants for _, lora, prompt in kinds]
    with LLM(folder, dtype="bfloat16", deterministic=True, max_num_batched_tokens=128, **SMALL) as llm:
        alone = [llm.generate(request)[0].outputs for request in requests]
        assert [output.outputs for output in llm.generate(requests)] == alone
    assert max(alone[0][0].token_ids) < VOCAB


def test_an_adapters_tables_leave_the_device_with_it(case):
    folder, [_, low, saved, *_] = case
    with LLM(folder, dtype="float32", max_loras=1, max_num_batched_tokens=128, **SMALL) as llm:
        used = []
        for _, lora, prompt in (low, saved, low, saved, low):
            llm.generate(Request(prompt, greedy(2), lora=lora))
            used.append(torch.cuda.memory_allocated())
    assert used[-2] - used[-1] > 1.5 * VOCAB * WIDE["hidden_size"] * 4


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt_oss", {}), ("gemma4_moe", {}), ("qwen3_moe", {"cpu_experts": True, "threads": 2})],
    ids=["gpt_oss", "gemma4", "cpu_experts"],
)
def test_adapters_of_routed_experts_equal_peft(tmp_path, name, options):
    assert_same_as_peft(tmp_path, name, **SMALL | {"threads": None, "max_num_batched_tokens": 64} | options)


def test_graphs_serve_experts_adapters_that_are_loaded_later_with_the_same_bits(tmp_path):
    model, loras = load(save_case(tmp_path, "gpt_oss")), [tmp_path / str(seed) for seed in range(3)]
    for seed, lora in enumerate(loras):
        save_lora(model, lora, seed=seed, r=4 + 8 * seed, **ADAPTERS["gpt_oss"])
    requests = [Request(random_prompt(30), greedy(16, logprobs=2), lora=lora) for lora in [*loras, None] * 2]
    options = {"dtype": "bfloat16", "deterministic": True, "max_loras": 2, "max_num_batched_tokens": 128}
    with LLM(tmp_path, **options, **SMALL) as llm:
        alone = [llm.generate(request)[0].outputs for request in requests]
        assert [output.outputs for output in llm.generate(requests)] == alone
    assert alone[:4] == alone[4:] and len({tuple(outputs[0].token_ids) for outputs in alone}) == 4
