"""Adapters against PEFT, on the families whose names, norms or embeddings differ from Llama's."""

import pytest
import torch

from headlong import LLM
from tests.families import save_case
from tests.features.oracle import EXACT, complete, gap_to, greedy
from tests.models.oracle import PROMPTS, TOLERANCE, load
from tests.tiny import save_soft_prompt, save_tuned

SHARDS = {"numa_shards": 2, "threads": 2}
NORMS = {
    "glm4_moe multimodal": ["post_attention_layernorm"],
    "granite 3": ["input_layernorm", "model.norm"],
    "granite_moe with a shared MLP": [],
    "kimi_k25": ["kv_a_layernorm"],
    "laguna": ["q_norm"],
    "minimax_m2": ["q_norm", "k_norm"],
    "ministral3 multimodal, tied, with a window": ["input_layernorm"],
    "mistral4": [],
    "muse_glimmer": ["post_feedforward_layernorm", "language_model.norm"],
    "olmo3": ["k_norm", "post_attention_layernorm"],
}


def generate(folder, **adapter):
    with LLM(folder, **EXACT | SHARDS) as llm:
        [output] = complete(llm, PROMPTS[2], greedy(5, return_generation_logits=True), **adapter)
    return output


def assert_same_as_peft(folder, model, **settings):
    tuned = save_tuned(model, folder / "lora", **settings)
    output = generate(folder, lora=folder / "lora")
    assert gap_to(tuned, PROMPTS[2], output) < TOLERANCE < gap_to(model, PROMPTS[2], output) / 30


@pytest.mark.parametrize("name", NORMS)
def test_lora_on_every_projection_with_trained_norms(tmp_path, name):
    model = load(save_case(tmp_path, name))
    linear = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear and name != "lm_head"]
    assert_same_as_peft(tmp_path, model, target_modules=linear, modules_to_save=NORMS[name] or None)


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["embed_tokens"]}, {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]}],
    ids=["low rank", "saved"],
)
def test_muse_normalizes_a_saved_embedding_but_not_a_low_rank_change(tmp_path, settings):
    assert_same_as_peft(tmp_path, load(save_case(tmp_path, "muse_glimmer")), **settings)


def test_muse_does_not_normalize_a_soft_prompt(tmp_path):
    model = load(save_case(tmp_path, "muse_glimmer"))
    tuned = save_soft_prompt(model, tmp_path / "prompt", token_dim=64, num_attention_heads=4, num_layers=5)
    assert gap_to(tuned, PROMPTS[2], generate(tmp_path, lora=tmp_path / "prompt")) < TOLERANCE
