"""Embedders and classifiers on a GPU. Each start of an engine compiles kernels, so each test has one."""

import pytest
import torch

from headlong import LLM
from tests.poolers import (
    TEXTS,
    classify,
    dense_module,
    embed,
    hidden_states,
    load,
    logits,
    save_modules,
    save_pooler,
    usual_embeddings,
)

SMALL = {"device": "cuda", "max_num_seqs": 16, "max_num_batched_tokens": 100}


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert", "qwen3"])
def test_embeddings_equal_transformers_and_have_the_same_bits_in_any_batch(tmp_path, family):
    expected = usual_embeddings(load(save_pooler(tmp_path, family)), TEXTS)
    with LLM(tmp_path, dtype="float32", **SMALL) as llm:
        together, alone = embed(llm, TEXTS), torch.cat([embed(llm, text) for text in TEXTS])
    torch.testing.assert_close(together, expected, atol=1e-4, rtol=0)
    assert torch.equal(together, alone)


def test_embedding_gemma_with_a_dense_layer_in_bfloat16_and_without_determinism(tmp_path):
    model, dense = load(save_pooler(tmp_path, "gemma")), dense_module(64, 96)
    save_modules(tmp_path, ("Pooling", {"pooling_mode": "mean"}), dense, ("Normalize", {}))
    means = torch.stack([hidden_states(model, text).mean(0) for text in TEXTS])
    expected = torch.nn.functional.linear(means, *dense[2].values()).tanh()
    with LLM(tmp_path, dtype="bfloat16", deterministic=False, **SMALL) as llm:
        assert torch.cosine_similarity(embed(llm, TEXTS), expected).min() > 0.995


def test_a_classifier_in_float16_has_the_same_bits_in_any_batch(tmp_path):
    model = load(save_pooler(tmp_path, "modernbert", "ForSequenceClassification", num_labels=3))
    with LLM(tmp_path, dtype="float16", **SMALL) as llm:
        together = classify(llm, TEXTS, use_activation=False)
        alone = torch.cat([classify(llm, text, use_activation=False) for text in TEXTS])
    torch.testing.assert_close(together, torch.stack([logits(model, text) for text in TEXTS]), atol=0.05, rtol=0)
    assert torch.equal(together, alone)
