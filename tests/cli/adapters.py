"""PEFT folders that change any model's output, written without loading the model."""

import json

import safetensors.torch
import torch


def save_adapter(folder, hidden_size, seed=0):
    a, b = torch.randn(2, 4, hidden_size, generator=torch.Generator().manual_seed(seed))
    name = "base_model.model.model.layers.0.self_attn.o_proj"
    tensors = {f"{name}.lora_A.weight": a.clone(), f"{name}.lora_B.weight": b.T.contiguous()}
    return _save(folder, {"peft_type": "LORA", "r": 4}, tensors)


def save_virtual_tokens(folder, hidden_size):
    rows = torch.randn(3, hidden_size, generator=torch.Generator().manual_seed(0))
    return _save(folder, {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 3}, {"prompt_embeddings": rows})


def _save(folder, config, tensors):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    return folder
