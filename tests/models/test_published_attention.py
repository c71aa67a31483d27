"""Gemma 4 and MiMo-V2-Flash ask for exactly the tensors of their published checkpoints, at full size.

The names and shapes are from public listings of those files. The files here have the same headers, over holes.
"""

import math

import msgspec
import pytest

from headlong.layers.weights import Weights
from headlong.loader.checkpoint import DummyWeights
from headlong.loader.drafters import find_mtp
from headlong.models.learned.assistant import Assistant, AssistantConfig
from tests.families import FULL, SLIDING
from tests.models.hollow import declare, mlp, within

SANDWICH = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
GEMMA = {"model_type": "gemma4_text", "vocab_size": 262144, "head_dim": 256, "global_head_dim": 512}
GEMMA |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 262144, "final_logit_softcapping": 30.0}
GEMMA["rope_parameters"] = {
    FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
    SLIDING: {"rope_theta": 10000.0, "rope_type": "default"},
}


def gemma(hidden, widths, period, sliding, full, extra={}, outer={}):  # noqa: B006
    """`sliding` and `full` are the widths of the queries, the keys and any values."""
    tensors = {"embed_tokens.weight": (262144, hidden), "norm.weight": (hidden,)} | outer
    types = [FULL if layer % period == period - 1 else SLIDING for layer in range(len(widths))]
    for layer, width in enumerate(widths):
        sizes, dim = (full, 512) if types[layer] == FULL else (sliding, 256)
        own = {f"self_attn.{part}_proj.weight": (size, hidden) for part, size in zip("qkv", sizes, strict=False)}
        own |= {"self_attn.o_proj.weight": (hidden, sizes[0]), "layer_scalar": (1,)}
        own |= {f"self_attn.{part}_norm.weight": (dim,) for part in "qk"}
        own |= {f"{name}_layernorm.weight": (hidden,) for name in SANDWICH} | within("mlp.", mlp(hidden, width))
        tensors |= within(f"layers.{layer}.", own | extra)
    text = {"hidden_size": hidden, "intermediate_size": widths[0], "num_hidden_layers": len(widths)}
    others = {"model.vision_tower.std_bias": (1152,), "model.embed_vision.embedding_projection.weight": (hidden, 768)}
    return GEMMA | text | {"layer_types": types}, within("model.language_model.", tensors) | others


def small_gemma(hidden, widths, *attention):
    extra = {"per_layer_input_gate.weight": (256, hidden), "per_layer_projection.weight": (hidden, 256)}
    extra["post_per_layer_input_norm.weight"] = (hidden,)
    outer = {"embed_tokens_per_layer.weight": (262144, 256 * len(widths)), "per_layer_projection_norm.weight": (256,)}
    outer["per_layer_model_projection.weight"] = 256 * len(widths), hidden
    text, tensors = gemma(hidden, widths, *attention, extra, outer)
    text |= {"hidden_size_per_layer_input": 256, "num_attention_heads": 8, "num_global_key_value_heads": None}
    return text, tensors | {"model.embed_audio.embedding_projection.weight": (hidden, 1536)}


_EXPERTS = {"experts.gate_up_proj": (128, 1408, 2816), "experts.down_proj": (128, 2816, 704)}
_EXPERTS |= {"router.proj.weight": (128, 2816), "router.scale": (2816,), "router.per_expert_scale": (128,)}
_EXPERTS |= {f"{at}_feedforward_layernorm_{i}.weight": (2816,) for at, i in [("pre", 2), ("post", 1), ("post", 2)]}
_LARGE = {"attention_k_eq_v": True, "use_bidirectional_attention": "vision", "sliding_window": 1024}
GEMMAS = {
    "31B": (
        gemma(5376, [21504] * 60, 6, (8192, 4096, 4096), (16384, 2048)),
        _LARGE | {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4},
    ),
    "26B-A4B": (
        gemma(2816, [2112] * 30, 6, (4096, 2048, 2048), (8192, 1024), _EXPERTS),
        _LARGE
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    ),
    "E4B": (
        small_gemma(2560, [10240] * 42, 6, (2048, 512, 512), (4096, 1024, 1024)),
        {"num_key_value_heads": 2, "num_kv_shared_layers": 18},
    ),
    "E2B": (
        small_gemma(1536, [6144] * 15 + [12288] * 20, 5, (2048, 256, 256), (4096, 512, 512)),
        {"num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    ),
}


def declare_gemma(folder, size):
    (text, tensors), settings = GEMMAS[size]
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "tie_word_embeddings": True}
    return declare(folder, config | {"text_config": text | settings}, tensors)[0]


@pytest.mark.parametrize(("size", "caches"), [("31B", 60), ("26B-A4B", 30), ("E4B", 24), ("E2B", 15)])
def test_gemma_4(tmp_path, size, caches):
    model = declare_gemma(tmp_path, size)
    assert len(model.caches(model.own_layers)) == caches and model.lm_head is model.embed_tokens


def test_the_assistant_of_e4b_fills_its_file_but_for_a_header(tmp_path):
    target = declare_gemma(tmp_path, "E4B")
    text = GEMMA | {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"num_hidden_layers": 4, "layer_types": [SLIDING] * 3 + [FULL], "vocab_size_per_layer_input": 0}
    config = msgspec.convert(AssistantConfig.normalize({"text_config": text}), AssistantConfig)
    weights = Weights(DummyWeights(target.kernels.dtype, target.kernels.device), target.kernels)
    Assistant.aux_layers(config, target.config)
    Assistant(config, weights, target)
    centroids = 2 * 2048 * 256 + 8 * 262144
    header = 159_138_208 - centroids - 2 * sum(map(math.prod, weights.parameters.shapes.values()))
    assert 80 < header / (len(weights.parameters.shapes) + 2) < 130


def test_two_layers_of_mimo_v2_flash_and_an_mtp_layer(tmp_path):
    def fp8(name, outputs, inputs, blocks=None):
        scales = "F32", blocks or outputs // 128, inputs // 128
        return {f"{name}.weight": ("F8_E4M3", outputs, inputs), f"{name}.weight_scale_inv": scales}

    def attention(heads, key_blocks=None):
        own = (
            fp8("q_proj", 12288, 4096) | fp8("k_proj", 192 * heads, 4096, key_blocks) | fp8("v_proj", 128 * heads, 4096)
        )
        sinks = {"attention_sink_bias": (64,)} if heads == 8 else {}
        return within("self_attn.", own | sinks | {"o_proj.weight": (4096, 8192)}) | {"input_layernorm.weight": (4096,)}

    after, dense = {"post_attention_layernorm.weight": (4096,)}, within("mlp.", mlp(4096, 16384, fp8))
    sparse = {"mlp.gate.weight": ("F32", 256, 4096), "mlp.gate.e_score_correction_bias": ("F32", 256)}
    for expert in range(256):
        sparse |= within(f"mlp.experts.{expert}.", mlp(4096, 2048, fp8))
    mtp = {f"{name}.weight": (4096,) for name in ("enorm", "hnorm", "pre_mlp_layernorm", "final_layernorm")}
    tensors = {"model.embed_tokens.weight": (152576, 4096), "lm_head.weight": (152576, 4096)}
    tensors |= {"model.norm.weight": (4096,)} | within("model.layers.0.", attention(4, 8) | after | dense)
    tensors |= within("model.layers.1.", attention(8) | after | sparse)
    tensors |= within("model.mtp.layers.0.", attention(8) | dense | mtp | {"eh_proj.weight": (4096, 8192)})
    config = {"architectures": ["MiMoV2FlashForCausalLM"], "model_type": "mimo_v2_flash", "vocab_size": 152576}
    config |= {"hidden_size": 4096, "intermediate_size": 16384, "num_attention_heads": 64, "num_hidden_layers": 2}
    config |= {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "sliding_window_size": 128}
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    model, weights = declare(tmp_path, config, tensors)
    assert find_mtp(model, weights, "auto") is not None
