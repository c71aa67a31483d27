"""Embedders and classifiers across ranks and NUMA shards."""

import pytest
import torch

from headlong import LLM
from tests.poolers import TEXTS, classify, load, logits, save_pooler


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("bert", {"pipeline_parallel_size": 2}),
        ("modernbert", {"tensor_parallel_size": 2}),
        ("mpnet", {"numa_shards": 2}),
    ],
)
def test_a_divided_classifier_equals_transformers(tmp_path, family, layout):
    model = load(save_pooler(tmp_path, family, "ForSequenceClassification"))
    with LLM(tmp_path, device="cpu", dtype="float32", max_num_batched_tokens=100, **layout) as llm:
        found = classify(llm, TEXTS, use_activation=False)
    torch.testing.assert_close(found, torch.stack([logits(model, text) for text in TEXTS]), atol=2e-4, rtol=0)
