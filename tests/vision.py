"""Tiny multimodal models. Each has the same ids for its image tokens."""

import base64
import io
import json

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 256}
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


_QWEN_SETTINGS = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 3000}}
_QWEN_SETTINGS |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.4]}
# By family: transformers' image processor and its settings, the template's text for an image, and the tokens that
# have the ids from IMAGE down.
FAMILIES = {
    "qwen3": (
        ("Qwen2VL", _QWEN_SETTINGS),
        "<|vision_start|><|image_pad|><|vision_end|>",
        ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    ),
    "gemma3": (
        ("Gemma3", {"size": {"height": 48, "width": 48}}),
        "<start_of_image>",
        ["<image_soft_token>", "<unused>", "<start_of_image>", "<end_of_image>"],
    ),
    "gemma4": (
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        "<|image|>",
        ["<|image|>", "<|video|>", "<|image>", "<image|>"],
    ),
    "mistral3": (
        ("Pixtral", {"patch_size": 8, "size": {"longest_edge": 64}}),  # its processor passes on a token's size
        "[IMG]",
        ["[IMG]", "<unused>", "[IMG_BREAK]", "[IMG_END]"],
    ),
    "idefics3": (
        ("Idefics3", {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}),
        "<image>",
        ["<image>", "<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in "12" for c in "12")],
    ),
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ '\\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ {'image': 'IMAGE', 'video': 'VIDEO'}.get(part.type) or part.text }}{% endfor %}"
    "{% endif %};{% endfor %}{{ 'a:' if add_generation_prompt }}"
)


def family_of(name):
    return next(traits for family, traits in FAMILIES.items() if name.startswith(family))


def image_processor(name, **changes):
    import transformers

    kind, settings = family_of(name)[0]
    return getattr(transformers, f"{kind}ImageProcessorPil")(**settings | changes)


def save_vision_model(folder, name, **changes):
    """With the settings of its image processor, and a tokenizer of bytes that also joins line breaks."""
    save_model(folder, **MODELS[name] | changes)
    image_processor(name).save_pretrained(folder)
    _, placeholder, special = family_of(name)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    tokens += [*(f"<{id}>" for id in range(len(tokens), IMAGE + 1 - len(special))), *reversed(special)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = _TEMPLATE.replace("IMAGE", placeholder).replace("VIDEO", placeholder.replace("image", "video"))
    config = {"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    import transformers

    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return kind.from_pretrained(folder, dtype=torch.float32, **eager).requires_grad_(False)


def noise(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def as_file(image, format="PNG", **settings):
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def as_url(image):
    return f"data:image/png;base64,{base64.b64encode(as_file(image)).decode()}"


def ask(*parts, role="user"):
    """A message of texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": as_url(part)}}
        for part in parts
    ]
    return {"role": role, "content": content}


@torch.no_grad()
def reference_logits(model, name, output, images, **settings):
    """transformers' logits for an output's prompt and tokens, from the pixels of its own image processor."""
    ids = torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids[:-1]])
    inputs = dict(image_processor(name, **settings)(images, return_tensors="pt"))
    inputs = {key: value for key, value in inputs.items() if not key.startswith("num_")}
    if name == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE).int()
    elif name.startswith(("qwen", "gemma4")):
        inputs["mm_token_type_ids"] = (ids == IMAGE).int()
    return model(input_ids=ids, **inputs).logits[0]


def logits_of(output):
    return torch.cat([output.context_logits, output.outputs[0].generation_logits[1:]])
