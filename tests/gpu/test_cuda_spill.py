"""A GPU's pages reach host memory on a stream of their own, and come back as they were."""

import pytest

from headlong import LLM
from tests.features.oracle import greedy
from tests.tiny import random_prompt

OPTIONS = {"device": "cuda", "deterministic": True, "kv_cache_tokens": 256, "max_model_len": 256, "max_num_seqs": 1}


@pytest.mark.parametrize(("host_cache_tokens", "cached"), [(None, 0), (512, 128)])
def test_an_evicted_prefix_comes_back_from_the_host(tiny_model, host_cache_tokens, cached):
    first, other = random_prompt(140), random_prompt(245, seed=1)
    with LLM(tiny_model, **OPTIONS, host_cache_tokens=host_cache_tokens, speculate="off") as llm:
        before, _, after = (llm.generate([each], greedy(max_tokens=8, logprobs=2))[0] for each in (first, other, first))
    assert (after.outputs, after.num_cached_tokens) == (before.outputs, cached)
