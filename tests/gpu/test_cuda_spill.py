"""A GPU's pages reach host memory on a stream of their own, and come back as they were."""

import pytest

from headlong import LLM
from tests import mixed_caches
from tests.families import save_case
from tests.features.oracle import greedy
from tests.tiny import random_prompt

OPTIONS = {"device": "cuda", "deterministic": True, "kv_cache_tokens": 256, "max_model_len": 256, "max_num_seqs": 1}


@pytest.mark.parametrize(("host_cache_tokens", "cached"), [(None, 0), (512, 128)])
def test_an_evicted_prefix_comes_back_from_the_host(tiny_model, host_cache_tokens, cached):
    first, other = random_prompt(140), random_prompt(245, seed=1)
    with LLM(tiny_model, **OPTIONS, host_cache_tokens=host_cache_tokens, speculate="off") as llm:
        before, _, after = (llm.generate([each], greedy(max_tokens=8, logprobs=2))[0] for each in (first, other, first))
    assert (after.outputs, after.num_cached_tokens) == (before.outputs, cached)


@pytest.mark.parametrize("room", [{"kv_cache_tokens": 2048}, {"kv_cache_tokens": 448, "host_cache_tokens": 2048}])
def test_layers_with_unlike_caches_share_the_pool(tmp_path, monkeypatch, room):
    folder = mixed_caches.save(tmp_path, monkeypatch)
    options = {"device": "cuda", "dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 64}
    with LLM(folder, draft_model=folder, num_speculative_tokens=30, **options, **room) as llm:
        mixed_caches.check_against_pytorch(llm, folder)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5"])
def test_evicted_pages_and_checkpoints_come_back_from_disk_after_a_restart(tmp_path, family):
    folder, prompts = save_case(tmp_path / "model", family), [random_prompt(200), random_prompt(245, seed=1)]
    options = OPTIONS | {"kv_cache_dir": tmp_path / "pages", "host_cache_tokens": 128, "speculate": "off"}
    runs = []
    for _ in range(2):
        with LLM(folder, **options) as llm:
            runs.append([llm.generate([prompt], greedy(max_tokens=8, logprobs=2))[0] for prompt in prompts])
    for before, after in zip(*runs, strict=True):
        assert after.outputs == before.outputs and after.num_cached_tokens >= 128
