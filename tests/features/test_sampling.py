"""Seeded samples against the exact distribution that transformers' warpers leave."""

from collections import defaultdict

import pytest
import torch
import transformers

from headlong import SamplingParams
from tests.features.oracle import complete, logits_of

PROMPT = [3, 1, 4]
WARPERS = {  # in the order in which they apply
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}


def distribution(logits, **filters):
    scores = logits.double()[None]
    for name, warper in WARPERS.items():
        if name in filters:
            scores = warper(filters[name])(None, scores)
    return scores[0].softmax(0)


def assert_drawn_from(tokens, probabilities):
    """Pearson's test. The tokens that are too rare for it share a bin."""
    counts, expected = torch.tensor(tokens).bincount(minlength=len(probabilities)), len(tokens) * probabilities
    assert not counts[expected == 0].any() and counts[expected > 12].all()
    common = expected >= 5
    counts, expected = (torch.cat([x[common], x[~common].sum(0, keepdim=True)]) for x in (counts, expected))
    terms = ((counts - expected) ** 2 / expected)[expected > 0]
    assert len(terms) > 1
    assert torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum() / 2) > 1e-3


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2.0, "top_k": 12},
        {"top_p": 0.6},
        {"temperature": 0.7, "min_p": 0.1},
        {"typical_p": 0.3},
        {"top_k": 20, "top_p": 0.7},
        {"temperature": 1.3, "top_k": 100, "top_p": 0.9, "min_p": 0.05, "typical_p": 0.7},
    ],
    ids=str,
)
def test_the_choices_of_one_seed(llm, oracle, filters):
    params = [SamplingParams(max_tokens=1, n=1000, seed=seed, **filters) for seed in range(3)]
    tokens = [choice.token_ids[0] for output in llm.generate([PROMPT] * 3, params) for choice in output.outputs]
    assert_drawn_from(tokens, distribution(logits_of(oracle, PROMPT)[-1], **filters))


def test_neighbouring_seeds_with_rules_before_the_filters(llm, oracle):
    filters, bias = {"temperature": 0.8, "top_p": 0.8}, torch.linspace(-2, 2, 301)
    params = [SamplingParams(max_tokens=1, seed=seed, embedding_bias=bias, **filters) for seed in range(2000)]
    tokens = [output.outputs[0].token_ids[0] for output in llm.generate([PROMPT] * 2000, params)]
    assert_drawn_from(tokens, distribution(logits_of(oracle, PROMPT)[-1] + bias, **filters))


def test_top_p_decays_to_its_least_and_is_reset(llm):
    """Every step gets the same logits, so only `top_p` tells the steps apart."""
    logits, by_top_p = -0.15 * torch.arange(301), defaultdict(list)
    decay = {"top_p": 0.9, "top_p_decay": 0.7, "top_p_min": 0.35, "top_p_reset_id": 1}
    for choice in complete(
        llm, PROMPT, SamplingParams(max_tokens=60, n=60, seed=0, logits_processor=lambda *_: logits, **decay)
    ):
        top_p = 0.9
        for token in choice.token_ids:
            by_top_p[top_p].append(token)
            top_p = 0.9 if token == 1 else max(0.7 * top_p, 0.35)
    assert len(by_top_p) == 4
    for top_p, tokens in by_top_p.items():
        assert_drawn_from(tokens, distribution(logits, top_p=top_p))
