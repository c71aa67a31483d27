"""Every family against transformers: on random weights, but for GPT-2."""

import copy
import math

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from headlong import LLM, SamplingParams
from headlong.loader.config import read_config
from headlong.loader.files import locate_model, read_json
from tests.families import CASES, FULL, SLIDING, WINDOW, longrope_factors, rename_tensors, rope, save_case, with_vision
from tests.models.oracle import PROMPTS, TOLERANCE, assert_same_logits, compare, compare_logits, generate, load
from tests.tiny import edit_json, edited_weights, save_model

DEEPSEEK = {
    "drop": ["head_dim", "qk_head_dim", "rope_interleave", "mlp_bias"],
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekForCausalLM"},
    "aux_loss_alpha": 0.001,
    "ep_size": 1,
    "moe_layer_freq": 1,
    "seq_aux": True,
    "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64}
    | {"beta_fast": 32, "beta_slow": 1, "mscale": 0.707, "mscale_all_dim": 0.707},
}
QWEN = {"use_sliding_window": False, "sliding_window": WINDOW, "max_window_layers": 1, "rope_theta": 1000000.0}
GEMMA3 = {"drop": ["_sliding_window_pattern", "use_bidirectional_attention", "tie_word_embeddings"]}
KIMI_DELTA = {
    "num_heads": 4,
    "head_dim": 16,
    "short_conv_kernel_size": 4,
    "kda_layers": [1, 3],
    "full_attn_layers": [2],
}
PHI3 = {"rope_theta": 10000.0, "attention_bias": False}
# How published checkpoints, saved by transformers 4, differ from a case's own config.json.
PUBLISHED = {
    "DeepSeek-V2-Lite": ("deepseek_v2", DEEPSEEK | {"scoring_func": "softmax", "n_group": 1, "topk_group": 1}),
    "DeepSeek-V3": ("deepseek_v3", DEEPSEEK | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}),
    "Qwen2.5, whose window is off": ("qwen2", QWEN | {"use_mrope": False}),
    "Qwen2 with its window on": ("qwen2", QWEN | {"use_sliding_window": True, "max_window_layers": 2}),
    "Qwen3-30B-A3B": ("qwen3_moe", QWEN | {"drop": ["num_local_experts"], "num_experts": 10, "rope_scaling": None}),
    "Kimi-Linear-48B-A3B": (
        "kimi_linear",
        {"drop": ["mlp_layer_types", "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim", "qk_head_dim"]}
        | {"linear_attn_config": KIMI_DELTA, "first_k_dense_replace": 1, "head_dim": 72, "mla_use_nope": True}
        | {"moe_layer_freq": 1, "moe_router_activation_func": "sigmoid", "use_grouped_topk": True}
        | {"num_nextn_predict_layers": 0, "rope_theta": 10000.0, "rope_scaling": None},
    ),
    "LFM2-350M": (
        "lfm2",
        {"drop": ["intermediate_size", "tie_word_embeddings"], "block_ff_dim": 112, "full_attn_idxs": [1]}
        | {"block_dim": 64, "block_norm_eps": 1e-5, "block_use_swiglu": True, "conv_dim": 64, "rope_theta": 1000000.0},
    ),
    "LFM2-8B-A1B": ("lfm2_moe", {"layer_types": CASES["lfm2_moe"]["layer_types"], "rope_theta": 1000000.0}),
    "GLM-4.6": (
        "glm4_moe",
        {"drop": ["num_mtp_layers"], "partial_rotary_factor": 0.5, "rope_scaling": None, "rope_theta": 1000000}
        | {"num_nextn_predict_layers": 1},
    ),
    "GLM-4.7-Flash": (
        "glm4_moe_lite",
        {"drop": ["mlp_layer_types", "qk_head_dim", "rope_interleave"], "first_k_dense_replace": 1}
        | {"partial_rotary_factor": 1.0, "rope_scaling": None, "rope_theta": 1000000, "topk_method": "noaux_tc"},
    ),
    "MiniMax-M2": (
        "minimax_m2",
        {"drop": ["partial_rotary_factor"], "rotary_dim": 16, "rope_theta": 5000000, "attn_type_list": [1, 1]}
        | {"qk_norm_type": "per_layer", "use_qk_norm": True, "scoring_func": "sigmoid", "use_routing_bias": True}
        | {"use_mtp": True, "num_mtp_modules": 3, "shared_intermediate_size": 0, "sliding_window": None},
    ),
    "Laguna-XS": (
        "laguna",
        {"layer_types": CASES["laguna"]["layer_types"], "rope_parameters": CASES["laguna"]["rope_parameters"]}
        | {"gating": "per-head", "gating_types": ["per_head"] * 3, "mlp_only_layers": [0], "decoder_sparse_step": 1}
        | {"norm_topk_prob": True, "drop": ["mlp_layer_types"]},
    ),
    "Olmo-3-7B": (
        "olmo3",
        {"rope_theta": 500000}
        | {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}},
    ),
    "SmolLM3-3B": ("smollm3", {"rope_theta": 5000000.0, "rope_scaling": None, "max_window_layers": 28}),
    "Granite-3.1-1B-A400M": ("granite_moe", {"rope_theta": 1500000.0, "rope_scaling": None}),
    "Mistral-7B": ("mistral", {"drop": ["head_dim"], "rope_theta": 1000000.0}),
    "Gemma 2": (
        "gemma2",
        {"drop": ["tie_word_embeddings"], "rope_theta": 10000.0, "cache_implementation": "hybrid"}
        | {"hidden_act": "gelu_pytorch_tanh", "sliding_window_size": WINDOW},
    ),
    "Gemma 3": (
        "gemma3",
        GEMMA3
        | {"sliding_window_pattern": 2, "rope_local_base_freq": 100, "rope_theta": 5000}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "cache_implementation": "hybrid"},
    ),
    "Phi-3-mini-128k": ("phi3", PHI3 | {"rope_scaling": {"type": "su", **longrope_factors(8)}}),
    "Phi-4-mini": (
        "phi3",
        PHI3
        | {"rope_scaling": {"type": "longrope", **longrope_factors(6)}, "partial_rotary_factor": 0.75}
        | {"sliding_window": 262144, "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False},
    ),
}


def save_as_published(folder, name):
    case, changes = PUBLISHED[name]
    drop = ["rope_parameters", "layer_types", "dtype", *changes.get("drop", ())]
    edit_json(save_case(folder, case) / "config.json", **changes | {"drop": drop}, torch_dtype="float32")
    return folder


@pytest.mark.parametrize("name", CASES)
def test_logits_and_greedy_tokens(tmp_path, name):
    assert_same_logits(save_case(tmp_path, name))


@pytest.mark.parametrize(
    ("name", "changes"), [("gpt2", {}), ("gpt2", {"activation_function": "gelu"}), ("gemma2", {})], ids=str
)
def test_exact_gelu_is_told_from_its_approximation(tmp_path, name, changes):
    assert_same_logits(save_case(tmp_path, name, **changes), tolerance=2e-4)  # the two are about 1e-3 apart


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs(tmp_path, name):
    assert_same_logits(save_as_published(tmp_path, name))


@pytest.mark.parametrize("name", ["DeepSeek-V3", "Gemma 3", "Phi-3-mini-128k", "MiniMax-M2", "Olmo-3-7B"])
def test_published_configs_that_transformers_5_has_saved_again(tmp_path, name):
    """They mix both spellings."""
    AutoConfig.from_pretrained(save_as_published(tmp_path, name)).save_pretrained(tmp_path)
    assert_same_logits(tmp_path)


def test_deepseeks_layer_for_multi_token_prediction_is_unused(tmp_path):
    model = load(save_as_published(tmp_path, "DeepSeek-V3"))
    with edited_weights(tmp_path) as tensors:
        extra = {name.removeprefix("model.layers.2."): tensors[name] for name in tensors if ".layers.2." in name}
        extra |= {f"{name}.weight": torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
        extra |= {f"{name}.weight": torch.ones(301, 64) for name in ("embed_tokens", "shared_head.head")}
        extra["eh_proj.weight"] = torch.ones(64, 128)
        tensors.update({f"model.layers.3.{name}": tensor.clone() for name, tensor in extra.items()})
    assert_same_logits(tmp_path, model=model)


def test_kimi_k25_as_published(tmp_path):
    model = load(save_case(tmp_path, "kimi_k25"))
    text = read_json(tmp_path / "config.json")["text_config"] | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}
    edit_json(tmp_path / "config.json", architectures=["KimiK25ForConditionalGeneration"], text_config=text)
    rename_tensors(tmp_path, "language_model.model.blocks.", "language_model.model.layers.")
    assert_same_logits(tmp_path, model=model)


def test_mistral_4_scales_its_scores_as_mistrals_own_settings_say(tmp_path):
    """They have apply_scale false, which config.json spells as two equal mscales. transformers scales all the same."""
    ropes = CASES["mistral4"]["rope_parameters"] | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
    model = load(save_case(tmp_path, "mistral4", rope_parameters=ropes))
    for layer in model.model.layers:
        layer.self_attn.scaling = layer.self_attn.qk_head_dim**-0.5
    assert_same_logits(tmp_path, model=model)


def test_olmo_3_with_one_rope_for_both_kinds_of_layer_scales_only_the_full_ones(tmp_path):
    ropes = CASES["olmo3"]["rope_parameters"]
    model = load(save_case(tmp_path, "olmo3", rope_parameters=ropes | {SLIDING: rope(theta=5000.0)["rope_parameters"]}))
    edit_json(tmp_path / "config.json", rope_parameters=ropes[FULL])
    assert_same_logits(tmp_path, model=model)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "laguna", "mimo", "olmo3"])
@pytest.mark.parametrize("theta", [None, 7.0])
def test_an_unscaled_rope_that_transformers_saved_beside_the_two_changes_nothing(tmp_path, name, theta):
    settings = {key: value for key, value in CASES[name].items() if key != "architecture"}
    getattr(transformers, CASES[name]["architecture"]).config_class(**copy.deepcopy(settings)).save_pretrained(tmp_path)
    clean, ropes = read_config(tmp_path), read_json(path := tmp_path / "config.json")["rope_parameters"]
    edit_json(path, rope_parameters=ropes | {"rope_theta": theta, "rope_type": "default"})
    assert read_config(tmp_path) == clean


def test_laguna_with_one_rope_and_no_window(tmp_path):
    full = CASES["laguna"]["rope_parameters"][FULL]
    model = load(save_case(tmp_path, "laguna", layer_types=None, rope_parameters={FULL: full}))
    edit_json(tmp_path / "config.json", drop=["layer_types"], rope_parameters=full, sliding_window=0)
    assert_same_logits(tmp_path, model=model)


def test_lagunas_attention_factor_of_1_means_the_gain_that_poolside_later_wrote(tmp_path):
    def ropes(gain):
        usual = CASES["laguna"]["rope_parameters"]
        return usual | {FULL: usual[FULL] | {"attention_factor": gain}}

    model = load(save_case(tmp_path, "laguna", rope_parameters=ropes(1 + 0.1 * math.log(8))))
    edit_json(tmp_path / "config.json", rope_parameters=ropes(1.0))
    assert_same_logits(tmp_path, PROMPTS[1:2], model=model)


def test_a_text_config_that_leaves_out_its_defaults(tmp_path):
    """As Gemma 3 4B's does, for its heads, both rotary bases and its pattern of windows."""
    text = {"model_type": "gemma3_text", "vocab_size": 301, "hidden_size": 64, "intermediate_size": 112}
    text |= {"num_hidden_layers": 7, "sliding_window": WINDOW, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    save_model(tmp_path, **with_vision(text))
    edit_json(tmp_path / "config.json", drop=["tie_word_embeddings", "dtype"], text_config=text, torch_dtype="float32")
    assert_same_logits(tmp_path, max_model_len=512)


def test_a_multimodal_checkpoint_with_the_names_of_its_modules(tmp_path):
    model = load(save_case(tmp_path, "gemma3 multimodal"))
    rename_tensors(tmp_path, "language_model.model.", "model.language_model.")
    for part in ("vision_tower.", "multi_modal_projector."):
        rename_tensors(tmp_path, part, f"model.{part}")
    assert_same_logits(tmp_path, model=model)


@pytest.mark.parametrize("prefix", ["transformer.", ""])
def test_gpt2_with_the_masks_that_older_checkpoints_hold(tmp_path, prefix):
    model = load(save_case(tmp_path, "gpt2"))
    rename_tensors(tmp_path, "transformer.", prefix)
    with edited_weights(tmp_path) as tensors:
        for layer, dtype in enumerate([torch.float32, torch.uint8]):
            tensors[f"{prefix}h.{layer}.attn.bias"] = torch.ones(1, 1, 512, 512, dtype=dtype).tril()
            tensors[f"{prefix}h.{layer}.attn.masked_bias"] = torch.tensor(-1e4)
    assert_same_logits(tmp_path, model=model)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "auto"}, 0.02),
        ({"dtype": "float16"}, 0.04),
        ({"dtype": "bfloat16"}, 0.3),
        ({"kv_cache_dtype": "bfloat16"}, 0.2),
        ({"quantization": "int8"}, 1.0),
    ],
    ids=str,
)
def test_lower_precisions_are_applied_to_deepseek_and_stay_close(tmp_path, options, tolerance):
    """Rounding sends a few tokens to other experts, so the worst rows do not count."""
    _, gaps = compare_logits(
        load(save_case(tmp_path, "deepseek_v3")), generate(tmp_path, PROMPTS, logits=True, **options)
    )
    assert 1e-4 < gaps.median() < tolerance


@pytest.mark.parametrize("name", ["deepseek_v3", "mixtral", "gemma3 multimodal", "gpt2", "glm4_moe", "muse_glimmer"])
def test_dummy_weights_need_only_the_config(tmp_path, name):
    (save_case(tmp_path, name) / "model.safetensors").unlink()
    with LLM(tmp_path, device="cpu", threads=1, load_format="dummy") as llm:
        [output] = llm.generate(PROMPTS[1], SamplingParams(max_tokens=4, ignore_eos=True))
    assert output.error is None and len(output.outputs[0].token_ids) == 4


def test_gpt2_on_its_real_weights():
    folder = locate_model("openai-community/gpt2", None, weights=True)
    texts = ["The capital of France is", " ".join(f"{n} squared is {n * n}." for n in range(12))]
    outputs = generate(folder, AutoTokenizer.from_pretrained(folder)(texts).input_ids, max_num_batched_tokens=37)
    # Log-probs: its logits share an offset of up to 300, which float32 cannot carry to within the tolerance.
    same_tokens, gap = compare(folder, outputs)
    assert gap < TOLERANCE
    assert same_tokens
