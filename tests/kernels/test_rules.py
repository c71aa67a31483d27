import math
import random

import pytest
import torch

from headlong.kernels.data import MAX_SCORE
from headlong.kernels.reference import ReferenceKernels
from headlong.types.sampling import Rules, Sampling, Timestamps
from tests.kernels.draws import Row, make_step, ruled, run_step
from tests.kernels.steps import assert_close

VOCAB = 37
RULES = {
    "edited": {"edited": True},
    "beam": {"beam_temperature": 0.7},
    "bias": {"bias": {0: 2.5, 3: -math.inf, VOCAB - 1: -4.0}},
    "repetition": {"repetition_penalty": 1.7},
    "presence": {"presence_penalty": -0.6},
    "frequency": {"frequency_penalty": 0.03},
    "relative": {"frequency_penalty": 1.5, "relative_frequency": True},
    "exposed": {"presence_penalty": 2.0, "exposed": True},
    "ngrams": {"ngram_size": 3},
    "words": {"bad_words": [[9], [1, 10], [2, 11], [0, 1, 12], [4, 0, 1, 13], [2, 0, 1, 14], [0] * 30]},
    "stop_tokens": {"stop_tokens": [20, 21], "min_tokens": 4},
    "openers": {"openers": [22, 23], "opening": 5},
    "forced": {"forced": {0: 7, 5: 0}},
    "masked": {"masked": True},
}
RULES["all"] = {name: value for rule in RULES.values() for name, value in rule.items()}
# (prompt, output, path). Ids from VOCAB on stand for a soft prompt's rows.
HISTORIES = [
    ([1], [], []),
    ([0, 1, 5, 0], [1], []),
    ([0, 1, VOCAB + 2, VOCAB, 0, 1, 6], [7, 7, 4], [0, 1]),
    ([3, 2], [8, 3, 2], []),
    ([5], [], [0, 1, 5, 0, 1]),
    ([2], [2, 2], [2]),
]


def check(kernels, logits, rows):
    step = make_step(logits, rows)
    actual, expected = run_step(kernels, step), run_step(ReferenceKernels(), step)
    assert_close(actual.scores[:3], expected.scores[:3])
    assert_close(actual.samples, expected.samples)
    return actual


@pytest.mark.parametrize("name", RULES)
def test_each_rule(decoding_kernels, name):
    rows = [Row(ruled(**RULES[name]), *history) for history in HISTORIES]
    rows += [Row(Sampling()), Row(ruled(**RULES[name]), given=3)]  # which have no scores
    logits = torch.randn(len(rows), VOCAB)
    assert not torch.allclose(check(decoding_kernels, logits, rows).scores.values[:-2], logits[:-2])


@pytest.mark.parametrize("lift", [-6, 0])
def test_timestamps(decoding_kernels, lift):
    outputs = [[], [31], [31, 4], [30, 4, 33], [30, 4, 33, 33], [30, 4, 33, 34, 5], [30, 2, 36, 36, 1], [3], [3, 32]]
    sampling = ruled(timestamps=Timestamps(30, 25, 2))
    rows = [Row(sampling, [35], output[:split], output[split:]) for output in outputs for split in (2, 9)]
    check(decoding_kernels, torch.randn(len(rows), VOCAB) + lift * (torch.arange(VOCAB) >= 30), rows)


@pytest.mark.parametrize("size", [1, 2, 5, 700, 2**30])
def test_long_histories_and_many_words_in_a_wide_vocabulary(decoding_kernels, size):
    vocab, draw = 4200, random.Random(0)
    ids = [0, 2047, 2048, 4199, vocab + 1]
    words = [[*draw.choices(ids[:4], k=draw.randint(1, 3)), draw.randrange(vocab)] for _ in range(600)]
    sampling = ruled(**RULES["all"] | {"ngram_size": size, "bad_words": words})
    rows = [
        Row(sampling, draw.choices(ids, k=600), draw.choices(ids[:4], k=530), ids[:2]),
        Row(sampling, [*range(100, 850)], [*range(100, 799)]),
    ]
    check(decoding_kernels, torch.randn(2, vocab), rows)


def test_top_p_decays_to_its_least_and_is_reset_by_output_alone(decoding_kernels):
    rules = Rules(top_p_decay=0.5, top_p_min=0.07, top_p_reset_id=3)
    histories = [([3], []), ([3, 0], [0]), ([0], [0, 0]), ([0], [0] * 600), ([0], [0, 3]), ([0], [0] * 600 + [3, 0])]
    histories += [([0], [0, 0], [3, 0, 0])]
    rows = [Row(Sampling(rules=rules, temperature=1, top_p=0.8), *history) for history in histories]
    step = check(decoding_kernels, torch.randn(len(rows), VOCAB), rows)
    assert step.scores.top_p.tolist() == pytest.approx([0.8, 0.4, 0.2, 0.07, 0.8, 0.4, 0.2], rel=1e-5)


def test_exposed_logprobs_are_of_the_distribution_that_was_sampled(decoding_kernels):
    sampling = Sampling(rules=Rules(bias={0: 3.0}, exposed=True), temperature=0.5, top_k=2, logprobs=3)
    step = check(decoding_kernels, torch.tensor([[-1.0, 1.0, 0.0, 0.5]]), [Row(sampling)])
    assert step.top.token[0, :2].tolist() == [0, 1]
    assert step.top.logprob[0, :3].tolist() == pytest.approx(
        [*torch.tensor([4.0, 2.0]).log_softmax(0).tolist(), -math.inf], abs=2e-5
    )


def test_an_exposed_score_that_the_temperature_would_overflow_can_still_be_drawn(decoding_kernels):
    sampling = Sampling(rules=Rules(bias={0: -math.inf, 1: -1e37}, exposed=True), temperature=1e-3)
    step = check(decoding_kernels, torch.zeros(1, 2), [Row(sampling)])
    assert (step.samples.token.tolist(), step.samples.logprob.tolist()) == ([1], [0])


def test_scores_are_never_nan_or_above_the_largest(decoding_kernels):
    step = make_step(torch.zeros(1, 5), [Row(ruled(edited=True, bias={3: -math.inf}))])
    step.scores.values[0] = torch.tensor([math.nan, math.inf, 2.0, math.inf, 3e38])
    expected = torch.tensor([[-math.inf, MAX_SCORE, 2.0, -math.inf, MAX_SCORE]])
    assert torch.equal(run_step(decoding_kernels, step).scores.values, expected)
