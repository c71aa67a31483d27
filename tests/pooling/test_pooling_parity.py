"""Every pooling family against transformers, alone and packed with others."""

import pytest
import torch

from headlong import LLM
from tests.poolers import FAMILIES, TEXTS, classify, embed, hidden_states, load, logits, save_pooler, usual_embeddings
from tests.tiny import LLAMA, save_model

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


@pytest.mark.parametrize("name", ["Gemma2Model", "Gemma3TextModel", "MistralModel", "Qwen2Model"])
def test_the_mean_of_a_causal_model_with_windows_equals_transformers(tmp_path, name):
    model = load(save_model(tmp_path, name, **LLAMA, head_dim=16, sliding_window=24, attn_logit_softcapping=None))
    with LLM(tmp_path, pooler_config={"pooling_type": "MEAN", "use_activation": False}, **EXACT) as llm:
        found = embed(llm, TEXTS * 2)
    expected = torch.stack([hidden_states(model, text).mean(0) for text in TEXTS])
    torch.testing.assert_close(found, expected.repeat(2, 1), atol=1e-4, rtol=0)
