import math

import pytest
import torch

from headlong.kernels.reference import ReferenceKernels
from headlong.types.sampling import Rules, Sampling
from tests.kernels.draws import Row, kept, make_step, run_step
from tests.kernels.steps import assert_close, copy_to

VOCABS = pytest.mark.parametrize("vocab", [21, 9001])
RULES = Rules(masked=True, bias={1: 3.0}, top_p_decay=0.9, top_p_min=0.1)
PLAIN = [*(Sampling(temperature=value) for value in (0, 1, 0.3, 1e-20)), Sampling(rules=Rules(masked=True))]
FILTERED = [
    Sampling(temperature=1, top_k=5),
    Sampling(temperature=9, top_k=20),  # which is more than some rows allow
    Sampling(temperature=2, top_p=0.3),
    Sampling(temperature=1.5, min_p=0.1),
    Sampling(temperature=1.5, typical_p=0.2),
    Sampling(temperature=3, top_k=12, top_p=0.6),
    Sampling(temperature=2, top_k=18, top_p=0.95, min_p=0.05, typical_p=0.7),
    Sampling(temperature=1.2, top_p=0.8, typical_p=0.5, rules=RULES),
    Sampling(temperature=0, top_k=3, top_p=0.5),
]


def run_both(kernels, logits, rows):
    step = make_step(logits, rows)
    return run_step(kernels, step), run_step(ReferenceKernels(), step)


@VOCABS
@pytest.mark.parametrize("samplings", [PLAIN * 3, FILTERED * 2], ids=["plain", "filtered"])
def test_sample(decoding_kernels, vocab, samplings):
    logits = 3 * torch.randn(len(samplings), vocab) - 5
    logits[::2, 3::4] = -math.inf
    rows = [Row(sampling, output=[0] * (i % 4)) for i, sampling in enumerate(samplings)]
    actual, expected = run_both(decoding_kernels, logits, rows)
    assert torch.equal(kept(actual), kept(expected))
    assert_close(actual.samples, expected.samples)


@VOCABS
@pytest.mark.parametrize("stride", [1, 3], ids=["whole vocabulary", "reduced"])
def test_the_noise_that_a_draft_adds_foretells_the_draw(decoding_kernels, vocab, stride):
    rows = [Row(Sampling(temperature=i % 4 * 0.7), output=[0] * (i % 5), path=[0, 0]) for i in range(12)]
    ids, logits = torch.arange(vocab)[::stride].flip(0) if stride > 1 else torch.arange(vocab), torch.randn(12, vocab)
    step = make_step(logits.where(torch.isin(torch.arange(vocab), ids), -math.inf), rows)
    arguments = logits[:, ids], ids.int(), step.draws.slot, 2, step.slots, step.settings
    actual, expected = copy_to(arguments, decoding_kernels.device), copy_to(arguments, "cpu")
    decoding_kernels.add_noise(*actual)
    ReferenceKernels().add_noise(*expected)
    torch.testing.assert_close(actual[0].cpu().exp(), expected[0].exp(), rtol=2e-4, atol=1e-3)
    assert ids[actual[0].argmax(1).cpu()].tolist() == run_step(decoding_kernels, step).samples.token.tolist()


@pytest.mark.parametrize("temperature", [1e-20, 1, 1e20])
def test_the_tightest_filters_keep_one_token(decoding_kernels, temperature):
    filters = [{"top_k": 1}, {"top_p": 1e-20}, {"min_p": 1}, {"typical_p": 1e-20}]
    rows = [Row(Sampling(temperature=temperature, **one)) for one in filters]
    actual, expected = run_both(decoding_kernels, torch.randn(4, 50), rows)
    assert kept(actual).sum(1).tolist() == [1] * 4
    assert_close(actual.samples, expected.samples)


def test_ties_stand_together_and_greedy_takes_the_lowest_id(decoding_kernels):
    logits = torch.tensor([[-1.0, 0.0, -0.0, -2.0, 0.0]]).repeat(3, 1)
    rows = [Row(Sampling()), Row(Sampling(temperature=9, top_k=1)), Row(Sampling(temperature=9, top_p=0.01))]
    step = run_step(decoding_kernels, make_step(logits, rows))
    assert step.samples.token[0] == 1
    assert kept(step)[1:].int().tolist() == [[0, 1, 1, 0, 1]] * 2
    tokens = run_step(decoding_kernels, make_step(logits[:1].repeat(12, 1), rows[1:2] * 12)).samples.token
    assert set(tokens.tolist()) == {1, 2, 4}


def test_a_given_token_is_scored_whatever_the_rules_and_filters(decoding_kernels):
    sampling = Sampling(temperature=1, top_k=1, prompt_logprobs=2, num_candidates=2, rules=Rules(bad_words=[[5]]))
    rows = [Row(sampling, given=given) for given in (5, 0, 2099, 2105)]  # the last is a soft prompt's
    actual, expected = run_both(decoding_kernels, torch.randn(4, 2100), rows)
    assert actual.samples.token.tolist() == [5, 0, 2099, 2099]
    assert_close(actual, expected)


@pytest.mark.parametrize("exposed", [False, True])
def test_a_row_with_every_token_banned_reports_infinity(decoding_kernels, exposed):
    rules = Rules(bad_words=[[token] for token in range(5)], exposed=exposed)
    rows = [Row(Sampling(rules=rules, **one)) for one in ({}, {"temperature": 1}, {"temperature": 1, "typical_p": 0.5})]
    rows.append(Row(Sampling(rules=rules, temperature=1, top_k=2, top_p=0.5, min_p=0.1, num_candidates=2)))
    for step in run_both(decoding_kernels, torch.randn(4, 5), rows):
        assert step.samples.logprob.tolist() == [math.inf] * 4
        assert step.samples.token.tolist() == [0] * 4
        assert step.candidates.score[3, :2].tolist() == [-math.inf] * 2


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1, "top_k": 4, "top_p": 0.5, "typical_p": 0.5},
        {"rules": Rules(beam_temperature=1)},
        {"rules": Rules(exposed=True)},
    ],
    ids=["greedy", "filtered", "beam", "exposed"],
)
def test_a_broken_row_reports_nan_and_a_token_in_range(decoding_kernels, settings):
    logits = torch.randn(5, 2100)
    logits[0, 2077], logits[1, 5], logits[2], logits[3] = math.nan, math.inf, -math.inf, math.nan
    rows = [Row(Sampling(logprobs=3, num_candidates=2 * ("rules" in settings), **settings))] * 5
    step = run_step(decoding_kernels, make_step(logits, rows))
    assert step.samples.logprob.isnan().tolist() == [True] * 4 + [False]
    assert step.samples.token[:4].tolist() == [0] * 4
    assert all(0 <= tokens.min() <= tokens.max() < 2100 for tokens in (step.top.token, step.candidates.token))


def tied_logits(rows, vocab):
    logits = (torch.randn(rows, vocab) * 3).round()
    logits[:, 2 :: 4096 if vocab > 4096 else 7] = 20
    return logits


@VOCABS
def test_top_logprobs(decoding_kernels, vocab):
    rows = [Row(Sampling(temperature=30, logprobs=count)) for count in (20, 0, None, 3)] * 2
    actual, expected = run_both(decoding_kernels, tied_logits(8, vocab), rows)
    assert_close(actual.top, expected.top)


@VOCABS
def test_list_candidates(decoding_kernels, vocab):
    rules = Rules(beam_temperature=2, bias={5: 7.25}, masked=True)
    rows = [
        Row(Sampling(rules=rules, num_candidates=4)),
        Row(Sampling(rules=rules, num_candidates=21, logprobs=0)),
        Row(Sampling(rules=rules, num_candidates=9, temperature=1, top_k=3)),  # these run out
        Row(Sampling(rules=rules)),
    ]
    actual, expected = run_both(decoding_kernels, tied_logits(4, vocab), rows)
    assert_close(actual.candidates, expected.candidates)
