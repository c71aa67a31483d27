"""Penalties, biases and bans."""

import math

import pytest
import torch

from tests.features.oracle import TINY_GAP, ask, complete, generate, greedy, logits_of
from tests.tiny import random_prompt

COUNT = "one, two, one, two, one,"
HA, EOS = 421, 2


def tokens_of(llm, prompt, max_tokens, **params):
    return complete(llm, prompt, greedy(max_tokens, **params))[0].token_ids


@pytest.mark.parametrize(
    "rule", [{"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 4}], ids=str
)
def test_repeats_on_a_real_model(smol, smol_oracle, rule):
    prompt = smol.get_tokenizer().encode(COUNT)
    assert (
        tokens_of(smol, prompt, 10)
        != tokens_of(smol, prompt, 10, **rule)
        == generate(smol_oracle, prompt, 10, **rule)[0]
    )


@pytest.mark.parametrize("word", ["Paris", "is Paris"])
def test_a_bad_word_counts_with_and_without_a_space(smol, smol_oracle, word):
    encode = smol.get_tokenizer().encode
    prompt, spellings = encode("The capital of France is"), [encode(word), encode(f" {word}")]
    [expected] = generate(smol_oracle, prompt, 6, bad_words_ids=spellings)
    assert tokens_of(smol, prompt, 6, bad_words=[word]) == tokens_of(smol, prompt, 6, bad_words=spellings) == expected
    assert tokens_of(smol, prompt, 6) != expected


def test_min_tokens_on_a_real_model(smol, smol_oracle):
    prompt = ask(smol, "What is the capital of France?")
    assert len(tokens_of(smol, prompt, 14)) < 12
    assert [tokens_of(smol, prompt, 14, min_tokens=12)] == generate(smol_oracle, prompt, 14, min_new_tokens=12)


def test_eos_is_allowed_right_after_min_tokens(smol):
    assert tokens_of(smol, " ha ha", 9, min_tokens=4, logit_bias={HA: 50, EOS: 100}) == [HA] * 4 + [EOS]


@pytest.mark.parametrize(
    "rule",
    [{"repetition_penalty": value} for value in (0.5, 1.2, 3.0)] + [{"no_repeat_ngram_size": n} for n in (1, 2, 3)],
    ids=str,
)
def test_repeats(llm, oracle, rule):
    bias, prompt = dict.fromkeys(range(1, 5), 5.0), [1, 2, 3, 1, 2, *random_prompt(12)]
    [expected] = generate(oracle, prompt, 40, sequence_bias=[[[token], 5.0] for token in bias], **rule)
    assert (
        tokens_of(llm, prompt, 40, logit_bias=bias) != tokens_of(llm, prompt, 40, logit_bias=bias, **rule) == expected
    )


@pytest.mark.parametrize(
    ("repetition", "presence", "frequency"), [(1, 2, 0), (1, 0, 0.7), (1, -1, 0.4), (1, 3, -0.2), (1.3, 0.5, 0.5)]
)
def test_biases_come_first_and_only_the_repetition_penalty_counts_the_prompt(
    llm, oracle, repetition, presence, frequency
):
    prompt, dense = [5, 6, 6, 300, 9], torch.randn(301, generator=torch.Generator().manual_seed(0))
    dense[100:200] = -math.inf
    sparse = {5: 5.0, 6: 4.0, 300: 4.5, 150: 99.0, int(dense.argmax()): -math.inf}
    penalties = {"repetition_penalty": repetition, "presence_penalty": presence, "frequency_penalty": frequency}
    tokens = tokens_of(llm, prompt, 40, logit_bias=sparse, embedding_bias=dense, **penalties)

    for index, scores in enumerate(logits_of(oracle, prompt + tokens[:-1])[len(prompt) - 1 :] + dense):
        scores[list(sparse)] += torch.tensor(list(sparse.values()))
        seen, counts = prompt + tokens[:index], torch.tensor(tokens[:index], dtype=torch.long).bincount(minlength=301)
        scores[seen] = torch.where(scores[seen] > 0, scores[seen] / repetition, scores[seen] * repetition)
        assert tokens[index] == (scores - presence * (counts > 0) - frequency * counts).argmax()
    assert tokens != tokens_of(llm, prompt, 40, logit_bias=sparse, embedding_bias=dense)


def test_rules_leave_the_logprobs_raw(llm, oracle):
    [completion] = complete(llm, [1, 2], greedy(1, logit_bias={"9": 100}, logprobs=0))
    raw = logits_of(oracle, [1, 2])[-1].log_softmax(0)
    assert completion.logprobs[0][9].logprob == pytest.approx(raw[9].item(), abs=TINY_GAP)


@pytest.mark.parametrize("search", [{}, {"beam_width": 2}, {"n": 2}], ids=str)
def test_a_request_that_bans_every_token_fails_alone(llm, search):
    expected = complete(llm, "a", greedy())
    doomed, healthy = llm.generate(["a", "a"], [greedy(embedding_bias=[-math.inf] * 301, **search), greedy()])
    assert "no token" in doomed.error and healthy.outputs == expected
    assert [output.finish_reason for output in doomed.outputs] == ["error"] * search.get("n", 1)
