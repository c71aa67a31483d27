"""Gemma 4's checkpoints and its assistant; and, with gpt-oss and MiMo, the engine's features on their attention."""

import pytest
import torch

from headlong import LLM, ModelError, OptionError, Request
from headlong.loader.config import read_config
from headlong.runner.compatibility import check_shards
from headlong.types.options import EngineOptions
from tests.every_kind import digest, every_kind, lora_targets, negate
from tests.families import CASES, FULL, WINDOW, save_case
from tests.features.oracle import EXACT, gap_to, greedy
from tests.features.test_learned import OPTIONS, assert_same_as_off, mixed, prompt
from tests.learned import save_pair
from tests.models.oracle import PROMPTS, TOLERANCE, assert_refused, assert_same_logits, compare_logits, generate, load
from tests.parallel.harness import NUMA, PIPELINE
from tests.tiny import edit_json, edited_weights, random_prompt, save_byte_tokenizer, save_lora, save_model

pytestmark = pytest.mark.usefixtures("never_late")

NAMES = pytest.mark.parametrize("name", ["gemma4_moe", "gemma4_small", "gpt_oss", "mimo"])
PROMPT, LOGITS = random_prompt(70), greedy(5, return_generation_logits=True)
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TOWER | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
AUDIO = TOWER | {"output_proj_dims": 16}
UNIFIED = {"mm_embed_dim": 16, "mm_posemb_size": 16, "output_proj_dims": 16, "patch_size": 2}


@pytest.mark.parametrize(
    ("case", "towers"),
    [
        ("gemma4_moe", {"vision_config": VISION}),
        ("gemma4_small", {"vision_config": VISION, "audio_config": AUDIO}),
        ("gemma4_unified", {"vision_config": UNIFIED, "audio_config": {"audio_embed_dim": 16}}),
    ],
    ids=["moe", "small", "unified"],
)
def test_multimodal_checkpoints_in_the_published_spelling(tmp_path, case, towers):
    """That has global_head_dim for per_layer_config, and keeps the weights for keys of the layers that share them."""
    text = CASES[case] | {"use_bidirectional_attention": "vision"}
    architecture = text.pop("architecture").replace("CausalLM", "ConditionalGeneration")
    model = load(save_model(tmp_path, architecture, text_config=text, **towers))
    assert_same_logits(tmp_path, PROMPTS[1:2], model=model)
    edit_json(tmp_path / "config.json", text_config=text)
    with edited_weights(tmp_path) as tensors:
        assert "model.language_model.norm.weight" in tensors and any("vision" in name for name in tensors)
        if case == "gemma4_small":
            tensors["model.language_model.layers.5.self_attn.k_proj.weight"] = torch.ones(64, 64)
    assert_same_logits(tmp_path, model=model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ({"enable_moe_block": True}, "enable_moe_block"),
        ({"per_layer_config": {"3": {"sliding_window": 8}}}, "sliding_window"),
        ({"pad_token_id": 301}, "pad_token_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, changes, cause):
    edit_json(save_case(tmp_path, "gemma4_small") / "config.json", **changes)
    assert_refused(tmp_path, cause)


def test_pipeline_stages_keep_layers_that_share_a_cache_together(tmp_path):
    """An even cut would fall between the two layers that are read. The per-layer inputs cross with the stream."""
    assert_same_logits(save_case(tmp_path, "gemma4_small"), **PIPELINE)
    with pytest.raises(OptionError, match="layers from 2 on must be in one stage"):
        check_shards(EngineOptions(pipeline_parallel_size=4), read_config(tmp_path)[1], 1)


def test_a_soft_prompt_takes_the_pad_tokens_per_layer_embeddings(tmp_path):
    """As an image does in transformers."""
    model, rows = load(save_case(tmp_path, "gemma4_small")), torch.randn(3, 64)
    tokens = torch.tensor([[0, 0, 0, *PROMPT[:9]]])
    embedded = torch.cat([rows[None], model.get_input_embeddings()(tokens[:, 3:])], 1)
    expected = model(inputs_embeds=embedded, per_layer_inputs=model.model.get_per_layer_inputs(tokens)).logits[0, -1]
    with LLM(tmp_path, **EXACT) as llm:
        [output] = llm.generate(Request([301, 302, 303, *PROMPT[:9]], LOGITS, prompt_embedding_table=rows))
    assert (output.outputs[0].generation_logits[0] - expected).abs().max() < TOLERANCE


@NAMES
def test_every_kind_of_request_gets_its_own_bits_with_drafts_chunks_and_reused_prefixes(tmp_path, name):
    folder = save_byte_tokenizer(save_case(tmp_path, name))
    requests, options = every_kind(lora_targets(folder)), {"device": "cpu", "batched_logits_processor": negate}
    with LLM(folder, **options, threads=1, speculate="off", enable_prefix_caching=False) as llm:
        alone = [digest(llm.generate(request)[0]) for request in requests]
    drafting = {"draft_model": folder, "speculate": "draft", "num_speculative_tokens": WINDOW + 6}
    with LLM(folder, **options, **drafting, threads=2, max_num_batched_tokens=50) as llm:
        assert [digest(output) for output in llm.generate(requests)] == alone
        assert llm.stats().accepted_tokens > 0 and llm.stats().prefix_hit_tokens > 0


@NAMES
def test_an_fp8_cache_is_applied_and_stays_close(tmp_path, name):
    """Gemma does not scale its scores, so random keys lose the most."""
    model = load(save_case(tmp_path, name))
    _, gaps = compare_logits(model, generate(tmp_path, PROMPTS, logits=True, kv_cache_dtype="fp8"))
    assert 1e-3 < gaps.median() < 1.0


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_reach_the_per_layer_projections(tmp_path, use_dora):
    tuned = save_lora(load(save_case(tmp_path, "gemma4_small")), tmp_path / "lora", use_dora=use_dora)
    with LLM(tmp_path, **EXACT | NUMA) as llm:
        [output] = llm.generate([PROMPT], LOGITS, lora_request=tmp_path / "lora")
    assert gap_to(tuned, PROMPT, output.outputs[0]) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("gemma4_moe assistant", NUMA), ("gemma4_small assistant", PIPELINE | NUMA), ("mimo mtp", NUMA)],
    ids=["assistant in shards", "assistant in stages", "mtp in shards"],
)
def test_drafters_of_a_model_in_shards_and_stages(tmp_path, kind, layout):
    plain, options = save_pair(tmp_path, kind)
    with LLM(**options, **OPTIONS | layout) as llm:
        assert_same_as_off(llm, plain, mixed())


def test_the_assistant_follows_reused_prefixes_and_preemption(tmp_path):
    plain, options = save_pair(tmp_path, "gemma4_small assistant")
    with LLM(**options, **OPTIONS, max_num_batched_tokens=24, kv_cache_tokens=128) as llm:
        assert_same_as_off(llm, plain, [Request(prompt(30, i // 2), greedy(max_tokens=50)) for i in range(6)])
        assert llm.stats().preemptions and llm.stats().prefix_hit_tokens


def test_an_assistant_is_refused_alone_and_for_another_model(tmp_path):
    _, options = save_pair(tmp_path, "gemma4_moe assistant")
    assert_refused(options["draft_model"], "learned drafter")
    others = {
        "only for Gemma 4": save_case(tmp_path / "a", "gemma3", vocab_size=53),
        "layer 1 reads KV heads": save_case(tmp_path / "b", "gemma4", vocab_size=53, num_global_key_value_heads=2),
        "layer 0 reads KV heads": save_case(tmp_path / "c", "gemma4", vocab_size=53, layer_types=[FULL] * 3),
    }
    for cause, model in others.items():
        with pytest.raises(ModelError, match=cause):
            LLM(**options | {"model": model}, **EXACT)
