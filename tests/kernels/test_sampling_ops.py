import math

import pytest
import torch

from headlong.kernels.data import Draws, Samples, Settings, TopLogprobs
from headlong.kernels.reference import ReferenceKernels
from tests.kernels.steps import assert_close, copy_to


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def sample(kernels, logits, settings, num_logprobs=-1):
    """Row i samples with settings[i % len(settings)], each of which is (temperature, top-k, top-p)."""
    rows, slots = len(logits), len(settings)
    temperature, top_k, top_p = torch.tensor(settings, dtype=torch.float32).T.contiguous()
    keys = torch.randint(-(2**31), 2**31, (slots, 2), generator=torch.Generator().manual_seed(1)).int()
    logits, draws, chosen, samples, top = (
        copy_to(group, kernels.device)
        for group in (
            logits,
            Draws(torch.arange(rows).int() % slots, torch.arange(rows).int()),
            Settings(temperature, top_k.int(), top_p, keys, ints(slots) + torch.tensor(num_logprobs).int()),
            Samples(ints(rows), torch.zeros(rows), torch.zeros(rows), ints(rows)),
            TopLogprobs(ints(rows), ints(rows, 20), torch.zeros(rows, 20)),
        )
    )
    kernels.sample(logits, draws, chosen, samples, filtered=bool((top_k > 0).any() or (top_p < 1).any()))
    kernels.top_logprobs(logits, draws, chosen, samples, top)
    return copy_to(samples, "cpu"), copy_to(top, "cpu")


@pytest.mark.parametrize("vocab", [21, 9001])
@pytest.mark.parametrize(
    "settings",
    [
        [(0, 0, 1), (1, 0, 1), (0.3, 0, 1), (1e-20, 0, 1)],
        [(1, 5, 1), (2, 0, 0.3), (1.5, 12, 0.6), (0, 3, 0.5), (1, 0, 1)],
    ],
    ids=["plain", "filtered"],
)
def test_sample(decoding_kernels, vocab, settings):
    logits = torch.randn(15, vocab) - 1
    logits[::2, 3::4] = -math.inf
    assert_close(sample(decoding_kernels, logits, settings)[0], sample(ReferenceKernels(), logits, settings)[0])


def test_ties_stand_together_and_greedy_takes_the_lowest_id(decoding_kernels):
    logits = torch.tensor([[-1.0, 0.0, -0.0, -2.0, 0.0]]).repeat(45, 1)
    tokens = sample(decoding_kernels, logits, [(0, 0, 1), (9, 1, 1), (9, 0, 0.01)])[0].token
    assert [set(tokens[slot::3].tolist()) for slot in range(3)] == [{1}, {1, 2, 4}, {1, 2, 4}]


@pytest.mark.parametrize("settings", [(0, 0, 1), (1, 4, 0.5)])
def test_a_broken_row_reports_nan_and_a_token_in_range(decoding_kernels, settings):
    logits = torch.randn(5, 2100)
    logits[0, 2077], logits[1, 5], logits[2], logits[3] = math.nan, math.inf, -math.inf, math.nan
    samples, _ = sample(decoding_kernels, logits, [settings], num_logprobs=3)
    assert samples.logprob.isnan().tolist() == [True] * 4 + [False]
    assert samples.token[:4].tolist() == [0] * 4


@pytest.mark.parametrize("vocab", [21, 9001])
def test_top_logprobs(decoding_kernels, vocab):
    logits = (torch.randn(8, vocab) * 3).round()  # full of ties
    logits[:, 2 :: 4096 if vocab > 4096 else 7] = 20
    arguments = logits, [(30, 0, 1)] * 4, [20, 0, -1, 3]
    assert_close(sample(decoding_kernels, *arguments)[1], sample(ReferenceKernels(), *arguments)[1])
