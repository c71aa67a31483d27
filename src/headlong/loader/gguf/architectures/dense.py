"""Llama, and the dense models that are derived from it."""

from headlong.loader.gguf import names
from headlong.loader.gguf.architectures import Recipe
from headlong.loader.gguf.settings import Settings


def llama(file: Settings) -> Recipe:
    """Also Mistral and Mixtral."""
    config = file.decoder("mistral" if file.get("attention.sliding_window", 0) else "llama")
    if experts := file.get("expert_count", 0):
        used = file.size("expert_used_count")
        config |= {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": used}
    return Recipe(config, names.llama(names.moe("block_sparse_moe", names.NUMBERED)), interleaved=True)


def qwen(file: Settings) -> Recipe:
    return Recipe(file.decoder(file.architecture), names.llama())


def phi3(file: Settings) -> Recipe:
    tensors = names.llama(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
    return Recipe(file.decoder("phi3"), tensors, fused_qkv=True)
