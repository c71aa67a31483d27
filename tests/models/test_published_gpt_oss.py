"""gpt-oss-20b as it is published: its config.json, and its tensors' names, types and shapes, with no values."""

import json
import math
import struct

import pytest
import torch

from headlong.kernels.cpu import CpuKernels
from tests.models.test_published_qwen import declare

CONFIG = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "attention_bias": True,
    "head_dim": 64,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.embed_tokens", "lm_head"]},
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
    "rope_theta": 150000,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
    "vocab_size": 201088,
}
PUBLISHED_BYTES = 13_761_264_768  # `total_size` in its index


def published_tensors(layers):
    linear = {"self_attn.q_proj": (4096, 2880), "self_attn.k_proj": (512, 2880), "self_attn.v_proj": (512, 2880)}
    linear |= {"self_attn.o_proj": (2880, 4096), "mlp.router": (32, 2880)}
    layer = {"input_layernorm.weight": (2880,), "post_attention_layernorm.weight": (2880,), "self_attn.sinks": (64,)}
    for name, shape in linear.items():
        layer |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for name, outputs in ("mlp.experts.gate_up_proj", 5760), ("mlp.experts.down_proj", 2880):
        layer |= {
            f"{name}_blocks": (32, outputs, 90, 16),
            f"{name}_scales": (32, outputs, 90),
            f"{name}_bias": (32, outputs),
        }
    outer = {
        "model.embed_tokens.weight": (201088, 2880),
        "lm_head.weight": (201088, 2880),
        "model.norm.weight": (2880,),
    }
    return outer | {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}


def save_hollow(folder, config):
    """The file is a hole after its header, so it takes no room. Returns the size of its tensors."""
    header, size = {}, 0
    for name, shape in published_tensors(config["num_hidden_layers"]).items():
        kind, width = ("U8", 1) if name.endswith(("_blocks", "_scales")) else ("BF16", 2)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [size, size := size + width * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)
    (folder / "config.json").write_text(json.dumps(config))
    return size


def gpu_kernels():
    pytest.importorskip("triton")
    from headlong.kernels.cuda import CudaKernels

    return CudaKernels(torch.bfloat16, "meta")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_it_is_held_in_under_14_gb(tmp_path, device):
    assert save_hollow(tmp_path, CONFIG) == PUBLISHED_BYTES
    model, source = declare(tmp_path, CpuKernels(1) if device == "cpu" else gpu_kernels())
    source.check_all_used(parameters := model.parameters, model.config.unused)
    matrices = sum(each.matrix.nbytes for each in parameters.matrices)
    others = sum(4 * math.prod(shape) for each in parameters.tensors for shape in each.shapes.values())
    print(f"gpt-oss-20b takes {matrices + others:,} bytes")
    assert PUBLISHED_BYTES < matrices + others < 14e9
