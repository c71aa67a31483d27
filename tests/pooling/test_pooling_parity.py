"""Every pooling family against transformers, alone and packed with others."""

import pytest
import torch

from headlong import LLM
from tests.poolers import FAMILIES, TEXTS, classify, embed, load, logits, save_pooler, usual_embeddings

EXACT = {"dtype": "float32", "max_num_batched_tokens": 100}  # so that some texts exceed a step's budget


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_equal_transformers_and_have_the_same_bits_in_any_batch(tmp_path, family):
    expected = usual_embeddings(load(save_pooler(tmp_path, family)), TEXTS)
    with LLM(tmp_path, **EXACT) as llm:
        together = embed(llm, TEXTS)
        assert llm.stats().steps < len(TEXTS)
        assert torch.equal(together, embed(llm, TEXTS[::-1]).flip(0))
        assert torch.equal(together, torch.cat([embed(llm, text) for text in TEXTS]))
        assert bool(llm.stats().prefix_hit_tokens) == (family == "qwen3")
    torch.testing.assert_close(together, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gemma"}))
def test_classifiers_equal_transformers_and_have_the_same_bits_in_any_batch(tmp_path, family):
    model = load(save_pooler(tmp_path, family, "ForSequenceClassification", num_labels=3))
    expected = torch.stack([logits(model, text) for text in TEXTS])
    with LLM(tmp_path, **EXACT) as llm:
        raw = classify(llm, TEXTS, use_activation=False)
        assert torch.equal(raw, torch.cat([classify(llm, text, use_activation=False) for text in TEXTS]))
        torch.testing.assert_close(classify(llm, TEXTS), raw.softmax(1))
        assert [each.outputs.label for each in llm.classify(TEXTS)] == [f"LABEL_{i}" for i in expected.argmax(1)]
    torch.testing.assert_close(raw, expected, atol=2e-4, rtol=0)
