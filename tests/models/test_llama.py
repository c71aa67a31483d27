"""The Llama family against transformers."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.models.oracle import PROMPTS, compare, generate
from tests.tiny import edit_json, save_llama

VARIANTS = {
    "grouped queries": {},
    "a key for each query": {"num_key_value_heads": 4},
    "one key for all queries": {"num_key_value_heads": 1},
    "attention biases": {"attention_bias": True},
    "mlp biases": {"mlp_bias": True},
    "tied embeddings": {"tie_word_embeddings": True},
    "head_dim of its own": {"head_dim": 32},
    "odd sizes": {"hidden_size": 54, "intermediate_size": 75, "num_attention_heads": 3, "num_key_value_heads": 1},
    "large epsilon": {"rms_norm_eps": 0.1},
    "stored in bfloat16": {"dtype": torch.bfloat16},
    "stored in float16": {"dtype": torch.float16},
}


def assert_matches_transformers(folder, prompts=PROMPTS, tolerance=1e-4, **options):
    same_tokens, gap = compare(folder, generate(folder, prompts, **options))
    assert gap < tolerance
    assert same_tokens


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(tmp_path, name):
    assert_matches_transformers(save_llama(tmp_path, **VARIANTS[name]))


def test_a_stored_head_outweighs_a_config_that_says_tied(tiny_copy):
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(tiny_copy)


def test_a_sharded_checkpoint(tmp_path):
    save_llama(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 4
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "auto"}, 0.02),
        ({"dtype": "float16"}, 0.03),
        ({"dtype": "bfloat16"}, 0.2),
        ({"kv_cache_dtype": "bfloat16"}, 0.1),
        ({"quantization": "int8"}, 0.5),
    ],
    ids=str,
)
def test_lower_precisions_are_applied_and_stay_close(tiny_model, options, tolerance):
    _, gap = compare(tiny_model, generate(tiny_model, PROMPTS, **options))
    assert 1e-4 < gap < tolerance


def test_a_real_model(smol_model):
    tokenizer = AutoTokenizer.from_pretrained(smol_model)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Why is the sky blue?"}], add_generation_prompt=True, tokenize=False
    )
    texts = ["The capital of France is", chat, " ".join(f"{n} squared is {n * n}." for n in range(20))]
    assert_matches_transformers(smol_model, tokenizer(texts).input_ids, tolerance=2e-3, max_tokens=24)
