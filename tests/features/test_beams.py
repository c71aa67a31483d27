"""Beam search against transformers."""

import itertools

import pytest

from headlong import LLM, SamplingParams
from tests.features.oracle import EXACT, TINY_GAP, ask, complete, gap_to, generate, greedy, logits_of
from tests.tiny import random_prompt, save_lora

END = 7
ENDS_OFTEN = {"end_id": END, "logit_bias": {END: 3.0}}


def search(llm, prompt, max_tokens, width, n, **params):
    return [beam.token_ids for beam in complete(llm, prompt, greedy(max_tokens, beam_width=width, n=n, **params))]


def their_search(model, prompt, max_tokens, width, n, **settings):
    return generate(model, prompt, max_tokens, num_beams=width, num_return_sequences=n, **settings)


def plain_search(model, prompt, max_tokens, width, *, rate=0.0, temperature=1.0, ends=lambda tokens: False):
    """Beams of which transformers has no equal, run to the end and with no length penalty."""
    beams, done = [(0.0, [])], []
    for length in range(1, max_tokens + 1):
        candidates = [
            (score + logprob + rate * place, score + logprob, [*tokens, token])
            for place, (score, tokens) in enumerate(beams)
            for token, logprob in enumerate(
                (logits_of(model, prompt + tokens)[-1] / temperature).log_softmax(0).tolist()
            )
        ]
        best = [candidate[1:] for candidate in sorted(candidates, reverse=True)[: 10 * width]]
        done += [beam for beam in best[:width] if ends(beam[1]) or length == max_tokens]
        beams = [beam for beam in best if not ends(beam[1])][:width]
    return [tokens for _, tokens in sorted(done, reverse=True)[:width]]


@pytest.mark.parametrize(
    ("question", "width", "n", "length_penalty", "early_stopping"),
    [
        ("What is 2 + 2?", 2, 2, 1.0, False),
        ("What is the capital of France?", 3, 1, 2.0, "never"),
        ("What is the capital of France?", 4, 4, 0.0, True),
        ("Say hello.", 5, 3, -1.0, "never"),
        ("What is 2 + 2?", 6, 6, 0.5, False),
        ("Is ice cold?", 7, 2, 0.0, False),
        ("What is the capital of France?", 8, 8, 1.0, True),
    ],
)
def test_a_real_model(smol, smol_oracle, question, width, n, length_penalty, early_stopping):
    shape, settings = (
        (ask(smol, question), 12, width, n),
        {"length_penalty": length_penalty, "early_stopping": early_stopping},
    )
    beams = search(smol, *shape, **settings)
    assert beams == their_search(smol_oracle, *shape, **settings)
    assert any(beam[-1] == 2 for beam in beams)


@pytest.mark.parametrize("width", [2, 3, 5, 8])
def test_length_penalties_and_early_stopping(llm, oracle, width):
    prompt, results = random_prompt(13, seed=width), set()
    for length_penalty, early_stopping in itertools.product([-0.5, 0.0, 1.0, 2.0], [True, False, "never"]):
        settings = {"length_penalty": length_penalty, "early_stopping": early_stopping}
        beams = search(llm, prompt, 20, width, width, **ENDS_OFTEN, **settings)
        theirs = {"eos_token_id": END, "sequence_bias": [[[END], 3.0]], **settings}
        assert beams == their_search(oracle, prompt, 20, width, width, **theirs), settings
        results.add(str(beams))
    assert len(results) > 2


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.6}, {"repetition_penalty": 1.6}),
        ({"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 2}),
        ({"bad_words": [[11], [12, 13], [13, 13]]}, {"bad_words_ids": [[11], [12, 13], [13, 13]]}),
        ({"min_tokens": 9}, {"min_new_tokens": 9}),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_with_rules(llm, oracle, ours, theirs):
    bias = {END: 5.0, 11: 4.0, 12: 4.0, 13: 4.0}
    theirs = theirs | {"eos_token_id": END, "sequence_bias": [[[token], value] for token, value in bias.items()]}
    changed = False
    for seed in range(3):
        shape = (random_prompt(15, seed), 14, 4, 4)
        beams = search(llm, *shape, end_id=END, logit_bias=bias, **ours)
        assert beams == their_search(oracle, *shape, **theirs)
        changed |= beams != search(llm, *shape, end_id=END, logit_bias=bias)
    assert changed


def test_with_an_adapter(llm, oracle, tmp_path):
    tuned, prompt = save_lora(oracle, tmp_path), random_prompt(15)
    beams = complete(llm, prompt, greedy(10, beam_width=3, n=3), lora=tmp_path)
    assert [beam.token_ids for beam in beams] == their_search(tuned.get_base_model(), prompt, 10, 3, 3)


def test_each_beam_has_the_raw_logits_and_logprobs_of_its_own_path(llm, oracle):
    prompt, wanted = random_prompt(14), {"logprobs": 1, "return_generation_logits": True}
    for beam in complete(llm, prompt, greedy(9, beam_width=4, n=4, repetition_penalty=1.3, **ENDS_OFTEN, **wanted)):
        assert gap_to(oracle, prompt, beam) < TINY_GAP
        rows = list(zip(beam.token_ids, beam.generation_logits.log_softmax(1), beam.logprobs, strict=True))
        assert beam.cumulative_logprob == pytest.approx(sum(row[token].item() for token, row, _ in rows), abs=TINY_GAP)
        assert all(entry[token].rank == 1 + (row > row[token]).sum() for token, row, entry in rows)


@pytest.mark.parametrize(("rate", "temperature"), [(0.3, 1.0), (2.0, 1.0), (0.0, 0.3)])
def test_the_diversity_rate_and_the_temperature(llm, oracle, rate, temperature):
    prompt = random_prompt(6)
    params = SamplingParams(max_tokens=6, beam_width=4, n=4, beam_search_diversity_rate=rate, temperature=temperature)
    beams = [beam.token_ids for beam in complete(llm, prompt, params)]
    assert beams == plain_search(oracle, prompt, 6, 4, rate=rate, temperature=temperature)
    assert beams != search(llm, prompt, 6, 4, 4)


def test_stop_strings_end_beams(llm, oracle):
    prompt, decode = random_prompt(6), llm.get_tokenizer().decode
    stop = [letter for letter in decode(search(llm, prompt, 8, 4, 1)[0][2:]) if letter.isascii()][:2]
    beams = complete(llm, prompt, greedy(8, beam_width=4, n=4, stop=stop, length_penalty=0, early_stopping="never"))
    expected = plain_search(oracle, prompt, 8, 4, ends=lambda tokens: decode(tokens[-1:]) in stop)
    assert [beam.token_ids for beam in beams] == expected
    assert beams[0].finish_reason == "stop"
    for beam in beams:
        assert beam.text + (beam.stop_reason or "") == decode(beam.token_ids)


def test_beam_options_do_nothing_at_width_one(llm):
    params = greedy(length_penalty=3.0, early_stopping="never", beam_search_diversity_rate=1.0)
    assert complete(llm, "abc", params) == complete(llm, "abc", greedy())


@pytest.mark.parametrize(
    "options",
    [{"kv_cache_tokens": 96}, {"max_num_seqs": 2}, {"max_num_batched_tokens": 3, "enable_prefix_caching": False}],
    ids=str,
)
def test_beams_that_do_not_all_fit_find_the_same(llm, tiny_model, options):
    prompts, params = [random_prompt(30, seed) for seed in range(2)], greedy(24, beam_width=5, n=5, logprobs=1)
    with LLM(tiny_model, **EXACT, **options) as tight:
        assert [o.outputs for o in tight.generate(prompts, params)] == [
            o.outputs for o in llm.generate(prompts, params)
        ]
        assert tight.stats().used_pages == 0
