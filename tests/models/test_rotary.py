"""Rotary scalings against transformers, which picks frequencies by each input's length where Headlong picks once."""

import pytest

from headlong import LLM, OptionError
from tests.families import longrope_factors, rope, save_case
from tests.models.oracle import PROMPTS, assert_same_logits
from tests.tiny import edit_json, save_llama

# Of the 8 frequencies, these keep some, stretch some and blend the rest.
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
LONGROPE = longrope_factors(8) | {"original_max_position_embeddings": 64}
SCALINGS = {
    "theta": rope(theta=100.0),
    "linear": rope("linear", factor=4.0),
    "llama3": rope("llama3", **LLAMA3),
    "yarn": rope("yarn", **YARN),
    "yarn with an attention factor": rope("yarn", **YARN, attention_factor=0.8),
    "yarn with betas": rope("yarn", **YARN, beta_fast=4.0, beta_slow=0.25),
    "yarn untruncated": rope("yarn", **YARN, beta_fast=12.0, truncate=False),
    "yarn with mscales": rope("yarn", **YARN, mscale=2.0, mscale_all_dim=0.5),  # only DeepSeek also scales its scores
    "longrope": rope("longrope", **LONGROPE),
    "longrope with a factor": rope("longrope", **LONGROPE, factor=2.0),
    "longrope with an attention factor": rope("longrope", **LONGROPE, attention_factor=0.8),
}


@pytest.mark.parametrize("name", SCALINGS)
def test_scalings(tmp_path, name):
    assert_same_logits(save_llama(tmp_path, **SCALINGS[name]), length=512)


@pytest.mark.parametrize(
    "scaling",
    [None, {"type": "linear", "factor": 4}, {"rope_type": "llama3", **LLAMA3}, {"type": "yarn", **YARN}],
    ids=["plain", "linear", "llama3", "yarn"],
)
def test_the_spellings_of_transformers_4(tiny_copy, scaling):
    edit_json(
        tiny_copy / "config.json",
        drop=["rope_parameters", "head_dim", "dtype"],
        rope_theta=1000,
        rope_scaling=scaling,
        torch_dtype="float32",
    )
    assert_same_logits(tiny_copy)


@pytest.mark.parametrize("options", [{"max_model_len": 200}, {"max_model_len": 201}, {"kv_cache_tokens": 176}], ids=str)
def test_longrope_takes_its_long_factors_if_max_model_len_exceeds_the_original_context(tmp_path, options):
    save_case(tmp_path, "phi3", original_max_position_embeddings=200)
    assert_same_logits(tmp_path, length=options.get("max_model_len", 512), **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_model_len": 50}, {"max_model_len": 180, "kv_cache_tokens": 1024}, {"max_model_len": 400}],
    ids=str,
)
def test_dynamic_scaling_stretches_for_max_model_len(tmp_path, options):
    save_llama(tmp_path, max_position_embeddings=100, **rope("dynamic", factor=4.0))
    length = options.get("max_model_len", 100)
    assert_same_logits(tmp_path, [prompt[: length - 12] for prompt in PROMPTS], length=length, **options)


def test_dynamic_scaling_stretches_no_further_than_its_factor(tmp_path):
    save_llama(tmp_path, max_position_embeddings=100, **rope("dynamic", factor=4.0))
    with pytest.raises(OptionError, match=r"max_model_len=401 .*400"):
        LLM(tmp_path, device="cpu", max_model_len=401)
