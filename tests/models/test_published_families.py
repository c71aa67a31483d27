"""The other attention families ask for exactly the tensors of their published checkpoints, at full size.

Each model here is a function from a number of layers to its config.json and its tensors. With all layers, those add up
to the size that is published for the checkpoint. The loader gets the first two, and any MTP layer. A vision tower
stands as one tensor of its whole size.
"""

import struct

import pytest

from headlong.loader.drafters import find_mtp
from tests.families import FULL, SLIDING
from tests.models.hollow import count_bytes, count_values, declare, mlp, plain, within

FP8 = "F8_E4M3"


def norms(size, *names):
    return {f"{name}.weight": (size,) for name in names}


def block(hidden, attention, rest, names=("input", "post_attention")):
    return norms(hidden, *(f"{name}_layernorm" for name in names)) | within("self_attn.", attention) | rest


def grouped(hidden, queries, keys, write=plain):
    own = write("q_proj", queries, hidden) | write("k_proj", keys, hidden) | write("v_proj", keys, hidden)
    return own | write("o_proj", hidden, queries)


def latent(hidden, heads, query_rank, rank, plain_dim, write=plain):
    """MLA, with 64 rotary dimensions and values of 128."""
    own = write("q_a_proj", query_rank, hidden) | write("q_b_proj", heads * (plain_dim + 64), query_rank)
    own |= write("kv_a_proj_with_mqa", rank + 64, hidden) | write("kv_b_proj", heads * (plain_dim + 128), rank)
    own |= norms(query_rank, "q_a_layernorm") | norms(rank, "kv_a_layernorm")
    return own | write("o_proj", hidden, heads * 128)


def experts(count, each):
    return {f"experts.{expert}.{name}": shape for expert in range(count) for name, shape in each.items()}


def deepseek_moe(hidden, count, width, write=plain):
    router = {"gate.weight": (count, hidden), "gate.e_score_correction_bias": ("F32", count)}
    return router | experts(count, mlp(hidden, width, write)) | within("shared_experts.", mlp(hidden, width))


def decoder(config, blocks, body="model."):
    table = config["vocab_size"], config["hidden_size"]
    tensors = within(body, {"embed_tokens.weight": table, "norm.weight": table[1:]})
    tensors |= {} if config.get("tie_word_embeddings") else {"lm_head.weight": table}
    for layer, own in enumerate(blocks):
        tensors |= within(f"{body}layers.{layer}.", own)
    return tensors


def sizes(model_type, layers, vocab, hidden, width, heads, kv_heads):
    config = {"model_type": model_type, "num_hidden_layers": layers, "vocab_size": vocab, "hidden_size": hidden}
    return config | {"intermediate_size": width, "num_attention_heads": heads, "num_key_value_heads": kv_heads}


def glm_4_5_air(layers=46):
    config = sizes("glm4_moe", layers, 151552, 4096, 10944, 96, 8) | {"architectures": ["Glm4MoeForCausalLM"]}
    config |= {"attention_bias": True, "head_dim": 128, "partial_rotary_factor": 0.5, "first_k_dense_replace": 1}
    config |= {"moe_intermediate_size": 1408, "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8}
    config |= {"num_nextn_predict_layers": 1, "rope_scaling": None, "rope_theta": 1000000, "use_qk_norm": False}
    attention = grouped(4096, 12288, 1024) | {"q_proj.bias": (12288,), "k_proj.bias": (1024,), "v_proj.bias": (1024,)}
    dense, sparse = (
        block(4096, attention, within("mlp.", own)) for own in (mlp(4096, 10944), deepseek_moe(4096, 128, 1408))
    )
    mtp = norms(4096, "enorm", "hnorm", "shared_head.norm") | plain("eh_proj", 4096, 8192)
    mtp |= plain("embed_tokens", 151552, 4096) | plain("shared_head.head", 151552, 4096)
    return config, decoder(config, [dense, *[sparse] * (layers - 1), sparse | mtp])


def minimax_m2_7(layers=62):
    def fp8(name, outputs, inputs):
        scales = "F32", outputs // 128, inputs // 128
        return {f"{name}.weight": (FP8, outputs, inputs), f"{name}.weight_scale_inv": scales}

    config = sizes("minimax_m2", layers, 200064, 3072, 1536, 48, 8) | {"architectures": ["MiniMaxM2ForCausalLM"]}
    config |= {"head_dim": 128, "rotary_dim": 64, "num_local_experts": 256, "num_mtp_modules": 3, "use_mtp": True}
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}
    moe = {"gate.weight": ("F32", 256, 3072), "e_score_correction_bias": ("F32", 256)}
    moe |= experts(256, mlp(3072, 1536, fp8, ("w1", "w3", "w2")))
    attention = grouped(3072, 6144, 1024, fp8) | norms(6144, "q_norm") | norms(1024, "k_norm")
    return config, decoder(config, [block(3072, attention, within("block_sparse_moe.", moe))] * layers)


def kimi_k2_5(layers=61):
    def int4(name, outputs, inputs):
        own = {"packed": ("I32", outputs, inputs // 8), "scale": (outputs, inputs // 32), "shape": ("I32", 2)}
        return within(f"{name}.weight_", own)

    text = sizes("kimi_k2", layers, 163840, 7168, 18432, 64, 64) | {"first_k_dense_replace": 1, "n_group": 1}
    text |= {"moe_intermediate_size": 2048, "n_routed_experts": 384, "n_shared_experts": 1, "num_experts_per_tok": 8}
    text |= {"topk_group": 1, "num_nextn_predict_layers": 0}
    weights = {"num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": True, "type": "int"}
    text["quantization_config"] = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    text["quantization_config"]["config_groups"] = {"group_0": {"weights": weights}}
    dense, sparse = (
        block(7168, latent(7168, 64, 1536, 512, 128), within("mlp.", own))
        for own in (mlp(7168, 18432), deepseek_moe(7168, 384, 2048, int4))
    )
    tensors = within("language_model.", decoder(text, [dense, *[sparse] * (layers - 1)]))
    others = {"mm_projector.proj.0.weight": (54_277_888,), "vision_tower.patch_embed.proj.weight": (416_866_032,)}
    return {"architectures": ["KimiK25ForConditionalGeneration"], "text_config": text}, tensors | others


def laguna_s_2_1(layers=48):
    def nvfp4(name, outputs, inputs):
        own = {"weight_packed": ("U8", outputs, inputs // 2), "weight_scale": (FP8, outputs, inputs // 16)}
        return within(f"{name}.", own | {"weight_global_scale": ("F32",), "input_global_scale": ("F32",)})

    def attention(heads):
        own = grouped(3072, heads * 128, 1024) | plain("g_proj", heads, 3072) | norms(128, "q_norm", "k_norm")
        return own | {"k_scale": (1,), "v_scale": (1,)}

    heads = ([48, 72, 72, 72] * 12)[:layers]
    config = sizes("laguna", layers, 100352, 3072, 12288, 48, 8) | {"architectures": ["LagunaForCausalLM"]}
    config |= {"num_attention_heads_per_layer": heads, "layer_types": [FULL if own == 48 else SLIDING for own in heads]}
    config |= {"num_experts_per_tok": 10, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
    weights = {"num_bits": 4, "group_size": 16, "strategy": "tensor_group", "type": "float"}
    config["quantization_config"] = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
    config["quantization_config"]["config_groups"] = {"group_0": {"weights": weights}}
    moe = {"gate.weight": (256, 3072), "experts.e_score_correction_bias": ("F32", 256)}
    moe |= experts(256, mlp(3072, 1024, nvfp4)) | within("shared_expert.", mlp(3072, 1024))
    mlps = within("mlp.", mlp(3072, 12288)), within("mlp.", moe)
    return config, decoder(config, [block(3072, attention(own), mlps[layer > 0]) for layer, own in enumerate(heads)])


def static_fp8(name, *shape):
    return {f"{name}.weight": (FP8, *shape), f"{name}.weight_scale_inv": (), f"{name}.activation_scale": ()}


def mistral3(text, blocks):
    config = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3", "text_config": text}
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    projector = 1024 + 4096 * 1024 + (1024 + text["hidden_size"]) * text["hidden_size"]
    others = plain("vision_tower.ln_pre", 403_305_472) | plain("multi_modal_projector.norm", projector)
    return config, within("language_model.", decoder(text, blocks)) | others


def devstral_small_2(layers=40):
    text = sizes("ministral3", layers, 131072, 5120, 32768, 32, 8) | {"head_dim": 128}
    own = block(5120, grouped(5120, 4096, 1024, static_fp8), within("mlp.", mlp(5120, 32768, static_fp8)))
    return mistral3(text, [own] * layers)


def mistral_small_4(layers=36):
    text = sizes("mistral4", layers, 131072, 4096, 12288, 32, 32) | {"head_dim": 128, "first_k_dense_replace": 0}
    text |= {"moe_intermediate_size": 2048, "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 4}
    moe = plain("gate", 128, 4096) | within("shared_experts.", mlp(4096, 2048, static_fp8))
    for name, shape in {"gate_up": (4096, 4096), "down": (4096, 2048)}.items():
        stack = {"": (FP8, 128, *shape), "_scale_inv": (128, 1, 1), "_activation_scale": (128,)}
        moe |= within(f"experts.{name}_proj", stack)
    return mistral3(text, [block(4096, latent(4096, 32, 1024, 256, 64, static_fp8), within("mlp.", moe))] * layers)


def muse_glimmer_30b(layers=52):
    text = sizes("muse_glimmer_text", layers, 202048, 6656, 19968, 32, 2) | {"head_dim": 128}
    text |= {"layer_types": (([SLIDING] * 3 + [FULL]) * 13)[:layers], "rope_parameters": {"rope_theta": 500000.0}}
    text["layer_rope_theta"] = [500000.0 * (kind == SLIDING) for kind in text["layer_types"]]
    attention = grouped(6656, 4096, 256) | plain("gate_proj", 4096, 6656)
    names = "input", "post_attention", "pre_feedforward", "post_feedforward"
    own = block(6656, attention, within("mlp.", mlp(6656, 19968)), names)
    others = plain("vision_tower.ln_pre", 1_852_639_744) | plain("vision_projection", 6656, 4096)
    others |= plain("vision_adapter.fc1", 4096, 6144) | plain("vision_adapter.fc2", 4096, 4096)
    tensors = decoder(text, [own] * layers, "model.language_model.") | within("model.", others)
    return {"architectures": ["MuseGlimmerForConditionalGeneration"], "text_config": text}, tensors


def olmo_3_1_32b_in_fp8(layers=64):
    def fp8(name, outputs, inputs):
        return {f"{name}.weight": (FP8, outputs, inputs), f"{name}.weight_scale": (outputs, 1)}

    config = sizes("olmo3", layers, 100278, 5120, 27648, 40, 8) | {"architectures": ["Olmo3ForCausalLM"]}
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2079441541679836}
    config["quantization_config"] = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    config["quantization_config"]["config_groups"] = {"group_0": {"weights": {"strategy": "channel", "type": "float"}}}
    attention = grouped(5120, 5120, 1024, fp8) | norms(5120, "q_norm") | norms(1024, "k_norm")
    own = block(5120, attention, within("mlp.", mlp(5120, 27648, fp8)), ("post_attention", "post_feedforward"))
    return config, decoder(config, [own] * layers)


def granite_3_1_1b(layers=24):
    config = sizes("granitemoe", layers, 49155, 1024, 512, 16, 8) | {"architectures": ["GraniteMoeForCausalLM"]}
    config |= {"num_local_experts": 32, "num_experts_per_tok": 8, "tie_word_embeddings": True}
    moe = plain("input_linear", 32, 1024, 1024) | plain("output_linear", 32, 1024, 512)
    moe |= plain("router.layer", 32, 1024)
    own = block(1024, grouped(1024, 1024, 512), within("block_sparse_moe.", moe))
    return config, decoder(config, [own] * layers)


def small_values(name):
    if name.endswith("weight_shape"):
        return struct.pack("<2i", *((7168, 2048) if "down" in name else (2048, 7168)))
    return struct.pack("<f", 1) if name.endswith("weight_global_scale") else None


# The Hub's count of a checkpoint's values, or the `total_size` in its index.
PUBLISHED = {
    glm_4_5_air: (count_values, 110_468_824_832),
    minimax_m2_7: (count_values, 228_703_644_928),
    kimi_k2_5: (count_values, 170_738_182_128),
    laguna_s_2_1: (count_bytes, 71_898_733_760),
    devstral_small_2: (count_values, 24_011_361_840),
    mistral_small_4: (count_values, 119_401_317_952),
    muse_glimmer_30b: (count_values, 29_776_626_688),
    olmo_3_1_32b_in_fp8: (count_bytes, 33_270_728_704),
    granite_3_1_1b: (count_values, 1_334_628_352),
}


@pytest.mark.parametrize("describe", PUBLISHED)
def test_the_loader_takes_its_tensors(tmp_path, describe):
    count, published = PUBLISHED[describe]
    assert count(describe()[1]) == published
    model, weights = declare(tmp_path, *describe(2), small_values)
    assert (find_mtp(model, weights, "auto") is not None) == (describe is glm_4_5_air)
