"""Published checkpoints in float32, against transformers."""

import dataclasses
import re
import wave

import numpy as np
import pytest
from transformers import AutoTokenizer, WhisperFeatureExtractor

from headlong import LLM, Request, RequestError, SamplingParams
from headlong.loader.files import locate_model
from tests.encoder_decoders import encoder_inputs, largest_gap, load, scored, search, timestamp_rules, tokens_of
from tests.features.oracle import EXACT, greedy
from tests.models.oracle import TOLERANCE
from tests.speech import speak

TASKS = [
    "Translate English to German: The house is wonderful, but the garden is too small for the children.",
    "Summarize: " + "The ferry runs three times a day in summer, and cars must be booked two days ahead. " * 9,
    "What is the capital of France?",
]
REVIEW = "Is this review positive or negative? Review: {}"
SPEECH = "Good morning. The weather is very nice today. We will go to the river in the afternoon."


@pytest.fixture(scope="module")
def flan_folder():
    return locate_model("google/flan-t5-small", None, weights=True)


@pytest.fixture(scope="module")
def flan(flan_folder):
    with LLM(flan_folder, max_model_len=512, kv_cache_tokens=4096, **EXACT) as llm:
        yield llm


def test_flan_t5(flan, flan_folder):
    model, tokenizer = load(flan_folder), AutoTokenizer.from_pretrained(flan_folder)
    for params in (scored(24), greedy(16, beam_width=4, n=2)):
        for task, output in zip(TASKS, flan.generate(TASKS, params), strict=True):
            request = Request(tokenizer.encode(task), params)
            assert output.prompt_token_ids == request.prompt
            assert tokens_of(output) == (expected := search(model, request))
            assert [each.text for each in output.outputs] == tokenizer.batch_decode(expected, skip_special_tokens=True)
            assert params.beam_width > 1 or largest_gap(model, request, output) < TOLERANCE


def test_a_grammar_leaves_flan_t5_its_own_tokens(flan):
    """Its answers begin with a space that decoding drops, and it has never seen them without."""
    reviews = [REVIEW.format(text) for text in ("I loved every minute.", "A dull and awful film.")]
    free, chosen = (flan.generate(reviews, greedy(**own)) for own in ({}, {"choices": ["positive", "negative"]}))
    assert [output.outputs[0].text for output in chosen] == ["positive", "negative"]
    assert list(map(tokens_of, chosen)) == list(map(tokens_of, free))


@pytest.mark.parametrize("start", [None, "The answer is"])
@pytest.mark.parametrize("pattern", [r"[0-9]{2}-[a-z]{3}", r" (yes|no)  ok"])
def test_flan_t5s_text_matches_its_grammar(flan, start, pattern):
    [output] = flan.generate(Request(TASKS[2], SamplingParams(regex=pattern, n=3, seed=0), decoder_prompt=start))
    assert all(re.fullmatch(pattern, each.text) for each in output.outputs), output.outputs


def test_a_grammar_that_t5_cannot_spell(flan):
    with pytest.raises(RequestError, match=r"json_schema .* vocabulary lacks"):
        flan.generate(TASKS[2], greedy(json_schema={"type": "object"}))
    [output] = flan.generate(TASKS[2], greedy(20, regex="[ab]{2}[{]"))
    assert "vocabulary lacks" in output.error and 2 not in output.outputs[0].token_ids  # which is <unk>


def test_whisper(tmp_path):
    model = load(folder := locate_model("openai/whisper-tiny", None, weights=True))
    with wave.open(str(speak(SPEECH, tmp_path / "speech.wav"))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        moments = np.arange(0, len(samples), file.getframerate() / 16000)
    audio = np.interp(moments, np.arange(len(samples)), samples)
    features = WhisperFeatureExtractor()(audio, sampling_rate=16000).input_features[0].T

    prompt = [50258, 50259, 50359, 50363]  # start, English, transcribe, no timestamps
    plain = Request(prompt, scored(40), encoder_features=features)
    beams = dataclasses.replace(plain, params=greedy(40, beam_width=3))
    timed, bare = (dataclasses.replace(plain, prompt=own, params=greedy(43)) for own in (prompt[:3], []))
    with LLM(folder, kv_cache_tokens=8192, **EXACT) as llm:
        outputs = [llm.generate(request)[0] for request in (plain, beams, timed, bare)]

    assert largest_gap(model, plain, outputs[0]) < 10 * TOLERANCE  # some of its states are in the tens
    [expected] = model.generate(**encoder_inputs(plain), language="en", max_new_tokens=40).tolist()
    assert tokens_of(outputs[0]) == [[*expected, model.generation_config.eos_token_id]]
    assert "morning" in outputs[0].outputs[0].text
    assert tokens_of(outputs[1]) == search(model, beams)
    assert tokens_of(outputs[2]) == search(model, timed, **timestamp_rules(model, timed.prompt))
    assert outputs[3].decoder_prompt_token_ids + tokens_of(outputs[3])[0] == prompt + tokens_of(outputs[0])[0]
