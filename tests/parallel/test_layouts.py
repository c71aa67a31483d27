"""Real processes and shards give the tokens of one rank. In float32, only the order of a sum separates them."""

import pytest

from headlong import LLM
from tests import encoder_decoders
from tests.every_kind import digest, every_encoder_kind, every_kind, lora_targets, negate
from tests.families import MAIN_CASES, save_case
from tests.features.oracle import greedy
from tests.models.oracle import assert_same_logits
from tests.parallel.harness import LAYOUTS, NUMA, PIPELINE, TENSOR
from tests.tiny import random_prompt, save_byte_tokenizer

OPTIONS = {"device": "cpu", "dtype": "float32", "threads": 1, "batched_logits_processor": negate}
DRAFTING = {"speculate": "lookahead", "num_speculative_tokens": 12, "max_num_batched_tokens": 150}


def run(folder, requests, **options):
    with LLM(folder, **OPTIONS | options) as llm:
        return [digest(output) for output in llm.generate(requests)], llm.stats()


def assert_same_but_for_rounding(actual, expected):
    assert actual == [(choices, pytest.approx(numbers, abs=5e-4)) for choices, numbers in expected]


@pytest.fixture(scope="module", params=["llama", "deepseek_v3"])
def case(request, tmp_path_factory, tiny_model):
    """A folder, a request of every kind, and what one rank makes of them."""
    folder = tiny_model
    if request.param != "llama":
        folder = save_byte_tokenizer(save_case(tmp_path_factory.mktemp("model"), request.param))
    requests = every_kind(lora_targets(folder))
    return folder, requests, run(folder, requests, speculate="off")[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_of_request_with_lookahead(case, layout):
    folder, requests, expected = case
    actual, stats = run(folder, requests, **LAYOUTS[layout] | DRAFTING)
    assert_same_but_for_rounding(actual, expected)
    assert actual == expected or layout != "pipeline"  # which adds nothing in another order
    assert stats.accepted_tokens > 0 and stats.used_pages == 0


def test_all_at_once_with_preemption_and_a_draft_model_changes_no_bit(case):
    folder, requests, expected = case
    drafting = {"draft_model": folder, "speculate": "draft", "num_speculative_tokens": 3, "kv_cache_tokens": 400}
    actual, stats = run(folder, requests, **TENSOR | PIPELINE | NUMA | drafting)
    assert_same_but_for_rounding(actual, expected)
    assert actual == run(folder, requests, speculate="off", **TENSOR | NUMA)[0]
    assert stats.accepted_tokens > 0 and stats.preemptions > 0


def test_every_rank_keeps_its_own_pages_on_disk_and_one_ranks_loss_is_a_miss(tiny_model, tmp_path):
    def cached_and_answer():
        with LLM(tiny_model, **OPTIONS | TENSOR | PIPELINE, kv_cache_dir=tmp_path) as llm:
            [output] = llm.generate([random_prompt(100)], greedy(max_tokens=8, logprobs=2))
        return output.num_cached_tokens, output.outputs

    _, answer = cached_and_answer()
    ranks = list(tmp_path.glob("*/*/"))
    assert len(ranks) == 4
    min(ranks[0].iterdir(), key=lambda path: path.stat().st_mtime_ns).unlink()  # the prefix's last page
    assert cached_and_answer() == (80, answer)


@pytest.mark.parametrize("name", MAIN_CASES)
def test_each_family_can_be_cut(tmp_path, name):
    """Four shards are more than most of these have key heads."""
    assert_same_logits(save_case(tmp_path, name), numa_shards=4)


@pytest.mark.parametrize("name", ["gemma3", "gpt2"])
def test_stages_with_tied_embeddings_and_unlike_windows(tmp_path, name):
    assert_same_logits(save_case(tmp_path, name), **PIPELINE)


@pytest.mark.parametrize("name", ["olmo3", "muse_glimmer"])
def test_ranks_with_norms_across_heads_or_on_the_embedding(tmp_path, name):
    assert_same_logits(save_case(tmp_path, name), **TENSOR | PIPELINE)


@pytest.mark.parametrize("name", encoder_decoders.MAIN_CASES)
def test_encoder_decoders(tmp_path, name):
    folder = save_byte_tokenizer(encoder_decoders.save_case(tmp_path, name))
    requests = every_encoder_kind(folder, speech=name == "whisper")
    actual, _ = run(folder, requests, **PIPELINE | (TENSOR if name == "t5" else NUMA) | DRAFTING)
    assert_same_but_for_rounding(actual, run(folder, requests, speculate="off")[0])
