"""Evicted prefix pages spill to host memory, and come back as they were."""

import pytest

from headlong import LLM, OptionError
from tests import encoder_decoders
from tests.families import save_case
from tests.features.oracle import EXACT, greedy
from tests.tiny import random_prompt

OPTIONS = EXACT | {"kv_cache_tokens": 128, "max_model_len": 128, "max_num_seqs": 1}


def cached_after_eviction(folder, **options):
    first, other, params = random_prompt(70), random_prompt(120, seed=1), greedy(max_tokens=8, logprobs=2)
    with LLM(folder, **OPTIONS | options) as llm:
        before, _, after = llm.generate([first, other, first], params)
    assert after.outputs == before.outputs
    return after.num_cached_tokens


@pytest.mark.parametrize(("host_cache_tokens", "cached"), [(None, 0), (256, 64), (32, 32)])
def test_the_host_keeps_as_much_of_a_prefix_as_it_has_room_for(tiny_model, host_cache_tokens, cached):
    assert cached_after_eviction(tiny_model, host_cache_tokens=host_cache_tokens) == cached


@pytest.mark.parametrize(
    ("family", "options"),
    [("deepseek_v3", {"kv_cache_dtype": "fp8"}), ("gemma2", {}), ("qwen3", {"numa_shards": 2, "threads": 2})],
)
def test_every_kind_of_page_spills(tmp_path, family, options):
    assert cached_after_eviction(save_case(tmp_path, family), host_cache_tokens=512, **options) == 64


@pytest.mark.parametrize(("host_cache_tokens", "cached"), [(None, 0), (512, 70)])
def test_an_encoded_source_spills(tmp_path, host_cache_tokens, cached):
    folder, params = encoder_decoders.save_case(tmp_path, "t5"), greedy(max_tokens=8, logprobs=2)
    first, *others = (random_prompt(length, seed=seed) for seed, length in enumerate([70, 120, 120]))
    with LLM(folder, **OPTIONS | {"kv_cache_tokens": 256}, host_cache_tokens=host_cache_tokens) as llm:
        before, *_, after = llm.generate([first, *others, first], params)
    assert (after.outputs, after.num_cached_tokens) == (before.outputs, cached)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"enable_prefix_caching": False}, "needs enable_prefix_caching"), ({}, "does not fit in memory")],
)
def test_a_pool_that_cannot_serve_is_refused(tiny_model, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(tiny_model, **OPTIONS | options, host_cache_tokens=2**31 - 1)
