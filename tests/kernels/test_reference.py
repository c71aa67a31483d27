"""The other back ends are held to the reference, and the reference to transformers and to plain arithmetic."""

import math

import pytest
import torch
import transformers as hf

from headlong.kernels.data import Adapters
from headlong.kernels.reference import ReferenceKernels
from headlong.layers.adapters import LowRank, pack_adapter
from headlong.types.adapters import Target
from headlong.types.sampling import Sampling
from tests.kernels.draws import Row, kept, make_step, ruled, run_step
from tests.kernels.steps import assert_close, ints

VOCAB, PROMPT = 40, 6
WORDS = [[9], [1, 10], [0, 2, 11], [2, 2, 1, 12]]
RULES = {
    "bias": ({"bias": {2: 1.5, 30: -3.0}}, hf.SequenceBiasLogitsProcessor([[[2], 1.5], [[30], -3.0]])),
    "repetition": ({"repetition_penalty": 1.4}, hf.RepetitionPenaltyLogitsProcessor(1.4)),
    "ngrams": ({"ngram_size": 3}, hf.NoRepeatNGramLogitsProcessor(3)),
    "words": ({"bad_words": WORDS}, hf.NoBadWordsLogitsProcessor(WORDS)),
    "stop_tokens": (
        {"stop_tokens": [20, 21], "min_tokens": 5},
        hf.MinNewTokensLengthLogitsProcessor(PROMPT, 5, [20, 21]),
    ),
    "unigrams": ({"ngram_size": 1}, hf.NoRepeatNGramLogitsProcessor(1)),
}
FILTERS = {
    "top_k": (15, hf.TopKLogitsWarper),
    "top_p": (0.9, hf.TopPLogitsWarper),
    "min_p": (0.06, hf.MinPLogitsWarper),
    "typical_p": (0.6, hf.TypicalLogitsWarper),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def run(logits, rows):
    return run_step(ReferenceKernels(), make_step(logits, rows))


@pytest.mark.parametrize("names", [*([name] for name in RULES), list(RULES)[:-1]], ids="+".join)
@pytest.mark.parametrize("beam", [False, True])
def test_rules_are_those_of_transformers(names, beam):
    logits, histories = torch.randn(60, VOCAB), [torch.randint(3, (PROMPT + i % 12,)) for i in range(60)]
    sampling = ruled(beam_temperature=float(beam), **{k: v for name in names for k, v in RULES[name][0].items()})
    rows = [Row(sampling, ids[:PROMPT].tolist(), ids[PROMPT:9].tolist(), ids[9:].tolist()) for ids in histories]
    process = hf.LogitsProcessorList(RULES[name][1] for name in names)
    inputs = logits.log_softmax(1) if beam else logits
    expected = [process(ids[None], x[None]) for ids, x in zip(histories, inputs, strict=True)]
    assert_close(run(logits, rows).scores.values, torch.cat(expected))


@pytest.mark.parametrize("names", [*([name] for name in FILTERS), list(FILTERS)], ids="+".join)
@pytest.mark.parametrize("temperature", [0.6, 1.7])
def test_filters_are_those_of_transformers(names, temperature):
    logits = 2 * torch.randn(30, VOCAB)
    sampling = Sampling(temperature=temperature, **{name: FILTERS[name][0] for name in names})
    warp = hf.LogitsProcessorList(warper(value) for value, warper in map(FILTERS.get, names))
    assert torch.equal(kept(run(logits, [Row(sampling)] * 30)), warp(None, logits / temperature) > -math.inf)


def test_presence_and_frequency_count_the_output_alone():
    row = Row(ruled(presence_penalty=0.5, frequency_penalty=2), prompt=[0, 1], output=[1, 2], path=[2])
    assert run(torch.zeros(1, 4), [row]).scores.values.tolist() == [[0, -2.5, -4.5, 0]]


def test_a_packed_adapter_adds_its_product():
    targets = [Target(name="absent", out_features=5, in_features=7), Target(name="own", out_features=21, in_features=7)]
    a, b, x, out = torch.randn(18, 7), torch.randn(21, 18), torch.randn(2, 7), torch.zeros(2, 26)
    adapter = pack_adapter({"own": LowRank(a, b)}, targets, torch.float32)
    weights, table = torch.frombuffer(bytearray(adapter.weights), dtype=torch.float32), ints(adapter.table).view(1, -1)
    adapters = Adapters(weights[None], table, ints([1]), ints([0]), ints([[1] + [-1] * 15]), 32)
    ReferenceKernels().adapt(x, out, adapters, 0, (5, 21))
    assert_close(out[1, 5:], x[1] @ a.T @ b.T)
    assert not out[0].any() and not out[:, :5].any()
