"""The model of the results in released/. Their fingerprints cover its bytes, so no library has a say in those."""

import hashlib
import json
import struct

import numpy as np

HIDDEN, INNER, VOCAB = 64, 1536, 256  # the weights pass 1 MiB, beyond which the release only sampled them
GENERATION_CONFIG = {"do_sample": False, "max_new_tokens": 3}
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


def save_released_model(folder, generation_config=None):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCAB, "hidden_size": HIDDEN}
    config |= {"intermediate_size": INNER, "num_hidden_layers": 1, "num_attention_heads": 2}
    files = {
        "config.json": config | {"max_position_embeddings": 32},
        "tokenizer.json": _byte_tokenizer(),
        "tokenizer_config.json": {"chat_template": TEMPLATE},
    }
    shapes = {"model.embed_tokens": (VOCAB, HIDDEN), "lm_head": (VOCAB, HIDDEN), "model.norm": (HIDDEN,)}
    layer = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    files |= {"generation_config.json": generation_config} if generation_config else {}
    return _save(folder, files, "model.safetensors", shapes)


def save_released_adapter(folder):
    name = "base_model.model.model.layers.0.self_attn.o_proj"
    shapes = {f"{name}.lora_A": (4, HIDDEN), f"{name}.lora_B": (HIDDEN, 4)}
    return _save(folder, {"adapter_config.json": {"peft_type": "LORA", "r": 4}}, "adapter_model.safetensors", shapes)


def _byte_tokenizer():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = map(chr, [*visible, *range(256, 512 - len(visible))])
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": {letter: id for id, letter in enumerate(letters)}, "merges": []}
    return {"version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model}


def _save(folder, files, weights, shapes):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    header, data = {}, b""
    for name, shape in shapes.items():
        noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(int(np.prod(shape))), np.int8)
        values = (noise / 512 + (len(shape) == 1)).astype("<f4").tobytes()
        span = [len(data), len(data) + len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": span}
        data += values
    text = json.dumps(header).encode().ljust(2048)
    (folder / weights).write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder
