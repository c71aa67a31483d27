"""Tiny multimodal models. Each has the same ids for its image tokens."""

from tests.families import CASES
from tests.tiny import LLAMA, save_model

IMAGE, VIDEO, OPENER, CLOSER = 300, 299, 298, 297

_TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN_IDS |= {"vision_start_token_id": OPENER, "vision_end_token_id": CLOSER}
_QWEN_TOWER = {"hidden_size": 48, "intermediate_size": 80, "depth": 3, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 25}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_QWEN3 = LLAMA | {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}}
_QWEN3_VL = _QWEN_IDS | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 64}
_GEMMA4 = {"image_token_id": IMAGE, "video_token_id": VIDEO, "boi_token_id": OPENER, "eoi_token_id": CLOSER}


def _text(name, **changes):
    return {key: value for key, value in CASES[name].items() if key != "architecture"} | changes


MODELS = {
    "qwen3_5": _QWEN_IDS
    | {
        "architecture": "Qwen3_5ForConditionalGeneration",
        "text_config": _text(
            "qwen3_5", head_dim=32, rope_parameters=_MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
        ),
        "vision_config": _QWEN_TOWER,
    },
    "qwen3_vl": _QWEN3_VL | {"architecture": "Qwen3VLForConditionalGeneration", "text_config": _QWEN3},
    "qwen3_vl_moe": _QWEN3_VL
    | {"architecture": "Qwen3VLMoeForConditionalGeneration", "text_config": _QWEN3 | _EXPERTS},
    "gemma3": {
        "architecture": "Gemma3ForConditionalGeneration",
        "text_config": _text("gemma3"),
        "vision_config": _TOWER | {"image_size": 48, "vision_use_head": False},
        "mm_tokens_per_image": 36,
        "image_token_index": IMAGE,
        "boi_token_index": OPENER,
        "eoi_token_index": CLOSER,
    },
    "gemma4": _GEMMA4
    | {
        "architecture": "Gemma4ForConditionalGeneration",
        "text_config": _text("gemma4", use_bidirectional_attention="vision"),
        "vision_config": _GEMMA4_TOWER | {"standardize": True},
    },
    "gemma4_small": _GEMMA4
    | {
        "architecture": "Gemma4ForConditionalGeneration",
        "text_config": _text("gemma4_small"),
        "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True},
    },
    "mistral3": {
        "architecture": "Mistral3ForConditionalGeneration",
        "text_config": LLAMA | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _TOWER | {"model_type": "pixtral", "image_size": 64, "head_dim": 24, "hidden_act": "silu"},
        "image_token_index": IMAGE,
        "tie_word_embeddings": False,
    },
    "idefics3": {
        "architecture": "Idefics3ForConditionalGeneration",
        "text_config": LLAMA | {"model_type": "llama"},
        "vision_config": _TOWER | {"image_size": 32},
        "image_token_id": IMAGE,
    },
}


def save_vision_model(folder, name, **changes):
    return save_model(folder, **MODELS[name] | changes)
