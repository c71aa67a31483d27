"""Learned drafters on a GPU, where the host sees a draft only if it has to."""

from unittest import mock

import pytest

from headlong import LLM, Request, SamplingParams
from headlong.speculation.learned import LearnedDrafter
from tests.every_kind import digest
from tests.features.test_learned import checked_against, prompt
from tests.learned import save_pair
from tests.training.test_training import count_time, save_predictable, train

pytestmark = pytest.mark.usefixtures("never_late")

OPTIONS = {
    "device": "cuda",
    "dtype": "float32",
    "kv_cache_tokens": 2048,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 128,
}


def run(llm, **params):
    """What five requests give, and how many drafted tokens they accept."""
    settings = [SamplingParams(max_tokens=70, seed=seed, logprobs=0, **params) for seed in range(5)]
    before = llm.stats().accepted_tokens
    outputs = llm.generate([Request(prompt(3 + 40 * i, i), each) for i, each in enumerate(settings)])
    return [digest(output) for output in outputs], llm.stats().accepted_tokens - before


@pytest.mark.parametrize(
    "kind", ["medusa", "redrafter", "eagle", "eagle3", "mtp", "qwen3_next mtp", "mimo mtp", "gemma4_small assistant"]
)
def test_drafts_are_right_and_need_no_host(tmp_path, kind):
    plain, options = save_pair(tmp_path, kind)
    with LLM(**options, **OPTIONS, num_speculative_tokens=16, enable_prefix_caching=False) as llm:
        expected, _ = run(llm, speculate="off")
        with mock.patch.object(LearnedDrafter, "propose") as propose:
            on_device, accepted = run(llm)
        assert not propose.called
        with checked_against(plain):  # a grammar or a logits processor makes the host ask for the drafts
            seen, accepted_when_seen = run(llm, logits_processor=lambda *arguments: None)
    assert accepted > 0.7 * accepted_when_seen > 20
    for outputs in on_device, seen:
        assert outputs == [(choices, pytest.approx(numbers, abs=2e-4)) for choices, numbers in expected]


def test_the_governor_sizes_drafts_that_it_never_sees(tmp_path):
    _, options = save_pair(tmp_path, "eagle3")
    with LLM(**options | {"speculate": "auto"}, **OPTIONS) as llm:
        (expected, _), (outputs, _) = run(llm, speculate="off"), run(llm)
        assert llm.stats().draft_tokens
    assert outputs == [(choices, pytest.approx(numbers, abs=2e-4)) for choices, numbers in expected]


@pytest.mark.parametrize("kind", ["medusa", "redrafter", "eagle", "eagle3"])
def test_one_that_is_trained_on_the_gpu_guesses_well(tmp_path, monkeypatch, kind):
    model, output = save_predictable(tmp_path / "model"), tmp_path / "drafter"
    count_time(monkeypatch)
    assert train(model, output, "--minutes", 5, kind=kind, device="cuda") == 0
    with LLM(model, draft_model=output, speculate="draft", num_speculative_tokens=1, **OPTIONS) as llm:
        llm.generate([prompt(4, seed) for seed in range(8)], SamplingParams(max_tokens=40, temperature=0))
        assert llm.stats().accepted_tokens > 0.1 * llm.stats().draft_tokens > 0  # chance is 1 in 301
