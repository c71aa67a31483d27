"""The LFM checkpoints that transformers' causal models cannot stand for: multimodal ones, and LFM3 as published."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from headlong import LLM
from tests.families import CASES, FULL, SLIDING, save_case
from tests.features.oracle import EXACT, complete, gap_to, greedy
from tests.models.oracle import PROMPTS, TOLERANCE, assert_same_logits, load
from tests.tiny import edit_json, edited_weights, save_lora, save_model

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}


@pytest.mark.parametrize(
    ("case", "architecture", "vision"),
    [
        ("lfm2", "Lfm2VlForConditionalGeneration", {"vision_use_head": False}),
        ("lfm3", "Lfm3VlForConditionalGeneration", {"num_key_value_heads": 2}),
    ],
    ids=["lfm2_vl", "lfm3_vl"],
)
def test_a_multimodal_checkpoint_and_its_adapter(tmp_path, case, architecture, vision):
    text = {key: value for key, value in CASES[case].items() if key != "architecture"}
    save_model(tmp_path, architecture, text_config=text, vision_config=VISION | vision, projector_hidden_size=16)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    assert_same_logits(tmp_path, model=model)
    tuned = save_lora(model, tmp_path / "lora")
    with LLM(tmp_path, **EXACT) as llm:
        [output] = complete(llm, PROMPTS[1], greedy(5, return_generation_logits=True), lora=tmp_path / "lora")
    assert gap_to(tuned, PROMPTS[1], output) < TOLERANCE < gap_to(model, PROMPTS[1], output) / 30


def test_the_published_lfm3_means_proportional_rope_by_default(tmp_path):
    """Its own code, vLLM and llama.cpp turn half of the pairs. From this config, transformers would turn all."""
    model = load(save_case(tmp_path, "lfm3"))
    ropes = {
        FULL: {"partial_rotary_factor": 0.5, "rope_theta": 1000000.0, "rope_type": "default"},
        SLIDING: {"rope_theta": 10000, "rope_type": "default"},
    }
    edit_json(tmp_path / "config.json", drop=["use_attention_gate", "attention_bias"], rope_parameters=ropes)
    assert_same_logits(tmp_path, model=model, tolerance=2e-4)  # the pairs in question turn slowly


def test_the_routers_epsilon_shows_where_every_score_is_small(tmp_path):
    """A feature that is large in every token drives all the logits far down."""
    with edited_weights(save_case(tmp_path, "lfm2_moe", num_dense_layers=0, tie_word_embeddings=False)) as tensors:
        tensors["model.embed_tokens.weight"][:, 0] = 20
        tensors["model.layers.0.ffn_norm.weight"][0] = 1
        tensors["model.layers.0.feed_forward.gate.weight"][:, 0] = -2.2
    assert_same_logits(tmp_path)
