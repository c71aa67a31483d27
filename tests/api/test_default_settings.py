import json
import logging

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from headlong import LLM, Executor, Request, SamplingParams
from headlong.loader.generation import apply_defaults, read_sampling_defaults
from tests.encoder_decoders import save_case
from tests.tiny import edit_json, random_prompt

PROMPT, HELLO = random_prompt(12), [{"role": "user", "content": "Hi"}]


def write_config(folder, **config):
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def tokens_of(outputs):
    return outputs[0].outputs[0].token_ids


@pytest.mark.parametrize("search", [{}, {"num_beams": 3, "length_penalty": 2.0}])
def test_no_settings_give_transformers_answer(tiny_copy, search):
    def expected(prompt=PROMPT):
        model = AutoModelForCausalLM.from_pretrained(tiny_copy)
        return model.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()

    settings = {"do_sample": False, "max_new_tokens": 12, "repetition_penalty": 1.3} | search
    write_config(tiny_copy, **settings)
    usual = expected()
    settings |= {"suppress_tokens": usual[:1], "sequence_bias": [[[7], 4.0]]}
    write_config(tiny_copy, **settings)
    usual = expected()
    write_config(tiny_copy, **settings, bad_words_ids=[usual[2:4]], eos_token_id=usual[1], min_new_tokens=6)

    with LLM(tiny_copy, device="cpu", threads=1, dtype="float32") as llm:
        assert tokens_of(llm.generate(PROMPT)) == tokens_of(llm.generate(Request(PROMPT))) == expected() != usual
        [reply] = llm.chat(HELLO)
        assert tokens_of([reply]) == expected(reply.prompt_token_ids)


def test_an_encoder_decoders_lengths_and_beams_are_transformers(tmp_path):
    folder = save_case(tmp_path, "bart")
    settings = {"num_beams": 3, "min_length": 6, "max_length": 9, "no_repeat_ngram_size": 2, "early_stopping": True}
    edit_json(folder / "generation_config.json", drop=["_from_model_config"], **settings)
    expected = AutoModelForSeq2SeqLM.from_pretrained(folder).generate(torch.tensor([[5, 6, 7, 8]]))[0, 1:].tolist()
    with LLM(folder, device="cpu", threads=1, dtype="float32") as llm:
        assert tokens_of(llm.generate([5, 6, 7, 8])) == expected


def test_explicit_settings_keep_their_own_defaults(tiny_copy):
    write_config(tiny_copy, temperature=0.5, top_k=1, max_new_tokens=8)
    with Executor(tiny_copy, device="cpu", threads=1, max_model_len=32) as executor:

        def run(request):
            return tokens_of(executor.pull(executor.submit(request)))

        greedy = run(Request(PROMPT, SamplingParams(temperature=0, max_tokens=8)))
        assert run(Request(PROMPT)) == greedy
        assert len(run(Request(PROMPT, SamplingParams()))) == 32 - len(PROMPT)
        assert run(Request(PROMPT, SamplingParams(max_tokens=8, seed=1))) != greedy
        edited = Request(PROMPT)
        edited.params.max_tokens = 3
        assert run(edited) == greedy[:3]
        assert executor.get_default_sampling_params(top_k=5) == SamplingParams(temperature=0.5, top_k=5, max_tokens=8)


@pytest.mark.parametrize(
    ("defaults", "given", "added"),
    [
        ({"beam_width": 4, "top_k": 5}, {}, {"beam_width": 4}),
        ({"beam_width": 4, "top_k": 5}, {"temperature": 0.7}, {"top_k": 5}),
        ({"beam_width": 4}, {"n": 8}, {}),
        ({"top_k": 5}, {"beam_width": 2}, {}),
        ({"min_tokens": 50}, {"max_tokens": 3}, {"min_tokens": 3}),
        ({"max_tokens": 3}, {"min_tokens": 50}, {"max_tokens": 50}),
        ({"bad_words": [[1]]}, {"bad_words": ["a"]}, {"bad_words": [[1], "a"]}),
    ],
)
def test_a_default_never_contradicts_the_request(defaults, given, added):
    assert apply_defaults(defaults, given) == given | added


def test_a_setting_that_is_not_followed_is_named(tmp_path, caplog):
    write_config(
        tmp_path, top_k=20.0, stop_strings=["a"], eta_cutoff=0.1, epsilon_cutoff=0.0, num_beams=2, do_sample=True
    )
    with caplog.at_level(logging.WARNING):
        assert read_sampling_defaults(tmp_path) == {"top_k": 20, "stop": ["a"]}
    assert caplog.text.rstrip().endswith("are not followed: eta_cutoff, num_beams")
