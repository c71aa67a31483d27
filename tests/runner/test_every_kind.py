"""One batch that holds every kind of request."""

import pytest

from headlong import LLM
from tests.every_kind import digest, every_kind, negate

OPTIONS = {"device": "cpu", "batched_logits_processor": negate}


@pytest.fixture(scope="module")
def alone(tiny_model):
    with LLM(tiny_model, threads=1, enable_prefix_caching=False, speculate="off", **OPTIONS) as llm:
        return [digest(llm.generate(request)[0]) for request in every_kind()]


@pytest.mark.parametrize(
    "cramped", [{}, {"kv_cache_tokens": 400, "max_num_batched_tokens": 50}], ids=["roomy", "paused"]
)
@pytest.mark.parametrize("source", ["suffix", "lookahead", "draft", "auto"])
def test_no_drafter_changes_a_bit(tiny_model, alone, source, cramped):
    """The draft model is the model itself, but without a request's adapter, soft prompt, grammar and processors."""
    with LLM(
        tiny_model, threads=1, speculate=source, draft_model=tiny_model, num_speculative_tokens=40, **OPTIONS | cramped
    ) as llm:
        assert [digest(output) for output in llm.generate(every_kind())] == alone
        assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens


def test_callers_drafts_change_no_bit(tiny_model, alone):
    requests = every_kind()
    for request, ([(tokens, *_), *_], _) in zip(requests, alone, strict=True):
        request.draft_tokens = None if request.params.beam_width > 1 else [*tokens[:9], 0, 0]
    with LLM(tiny_model, threads=1, speculate="off", max_num_batched_tokens=50, **OPTIONS) as llm:
        assert [digest(output) for output in llm.generate(requests)] == alone
        assert llm.stats().accepted_tokens > 100


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 2, "max_num_batched_tokens": 4096},
        {"max_num_batched_tokens": 23, "chunking_policy": "equal_progress", "max_loras": 1},
        {"kv_cache_tokens": 400},
        {"max_num_seqs": 2, "scheduler_policy": "static_batch", "enable_prefix_caching": False, "max_cpu_loras": 1},
    ],
    ids=["roomy", "chunked", "paused", "narrower_than_the_beams"],
)
def test_each_request_gets_the_bits_that_it_gets_alone(tiny_model, alone, options):
    with LLM(tiny_model, **OPTIONS | {"threads": 1} | options) as llm:
        assert [digest(output) for output in llm.generate(every_kind())] == alone
        assert llm.stats().preemptions > 0 or "kv_cache_tokens" not in options
        assert llm.stats().used_pages == 0
