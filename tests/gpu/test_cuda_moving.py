"""The options that vLLM's users bring, where they concern a GPU."""

import shutil

import pytest
import torch

from headlong import LLM
from headlong.api.memory import Memory
from headlong.server.options import ListedModel
from tests.features.oracle import greedy
from tests.gpu.test_cuda_engine import SMALL
from tests.server.test_several_models import by_model, serve_pool


def test_enforce_eager_captures_no_graph_and_changes_no_bit(tiny_model, monkeypatch):
    def generate(**options):
        with LLM(tiny_model, deterministic=True, **SMALL | options) as llm:
            return llm.generate("Hello", greedy(max_tokens=12, logprobs=2))[0].outputs

    expected = generate()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    assert generate(enforce_eager=True) == expected


def test_the_cards_memory_is_measured():
    [free, *_] = Memory.measure().cards
    assert 0 < free < torch.cuda.mem_get_info(0)[1]


def test_two_models_share_a_card(tiny_model, tmp_path):
    options = {"device": "cuda", "max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 2**26}
    listed = [ListedModel(str(shutil.copytree(tiny_model, tmp_path / name)), options, [name]) for name in "ab"]
    with serve_pool(listed) as api:
        first, second = (api.complete("Hello", model=name, logprobs=0).choices[0] for name in "ab")
        assert first.logprobs.token_logprobs == pytest.approx(second.logprobs.token_logprobs, abs=1e-3)
        assert by_model(api, "headlong_model_loaded") == {"a": 1, "b": 1}
