"""A tiny random model of any type that transformers has, made by shrinking that type's default config."""

import copy
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from headlong.layers.rotary import Lengths
from headlong.layers.weights import Weights
from headlong.loader.checkpoint import open_checkpoint
from headlong.loader.config import read_config
from headlong.runner.model_runner import ModelRunner
from headlong.runner.replay import Eager
from headlong.runner.sizing import fit_to_layers, wanted_limits
from headlong.types.options import EngineOptions
from tests.families import CONV, FULL, LINEAR, SLIDING, WINDOW
from tests.models.oracle import TOLERANCE, compare_logits, generate
from tests.tiny import LLAMA, random_prompt, save_byte_tokenizer

CAUSAL_TYPES = dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_PROMPTS = [random_prompt(length, seed=length) for length in (1, 21, 70)]
_FALLBACK = {"model_impl": "transformers", "max_num_batched_tokens": 37}
_LAYERS = 4
_MOST_PARAMETERS = 20_000_000
_SIZES = {
    LLAMA["vocab_size"]: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_target_positions max_seq_len n_ctx",
    96: "intermediate_size ffn_dim n_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size intermediate_size_mlp "
    "dense_intermediate_size prefix_dense_intermediate_size",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim",
    48: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank",
    32: "kv_lora_rank global_head_dim",
    WINDOW: "sliding_window",
    16: "head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_channels hidden_size_per_layer_input swa_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts n_group",
    1: "topk_group first_k_dense_replace",
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()} | dict.fromkeys(_DEPTHS, _LAYERS)
_NEEDED = (  # where a default of None gives no model, or a simpler one
    *("head_dim", "num_key_value_heads", "q_lora_rank", "n_group", "num_experts_per_tok"),
    *("num_experts", "n_routed_experts", "moe_intermediate_size"),
)
_DERIVED = ("qk_head_dim", "per_layer_config")
_PARTS = ("text_config", "vision_config", "audio_config")  # whose changes are merged
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8}
_SHARED_KV = {"num_kv_shared_layers": 2, "layer_types": [SLIDING, FULL, SLIDING, FULL]}
_MROPE = {
    "text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 3, 3]}},
    "vision_config": {"embed_dim": 64, "out_hidden_size": 64},
}
# Where shrinking alone gives no model, or one without the layers that its checkpoints have.
_CHANGES = {
    "axk2": {"topk_group": 1},
    "bamba": _MAMBA,
    "cohere_compass_text": {"rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 1000.0}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1000.0, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": _SHARED_KV | {"laurel_rank": 8, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    "granitemoehybrid": _MAMBA,
    "lfm2": {"layer_types": [CONV, FULL, CONV, FULL]},
    "lfm2_moe": {"layer_types": [CONV, FULL, CONV, FULL]},
    "qwen4_exp_text": {"layer_types": [LINEAR] * 4},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [16, 16]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
} | {f"{name}ForConditionalGeneration": _MROPE for name in ("Glm4v", "Qwen2VL", "Qwen2_5_VL")}


def tiny_config(model_type, **changes):
    kind = getattr(transformers, CAUSAL_TYPES.get(model_type, model_type))
    settings = _shrink(kind.config_class().to_dict())
    for name, value in (_CHANGES.get(model_type, {}) | changes).items():
        settings[name] = settings[name] | value if name in _PARTS else value
    config = kind.config_class.from_dict(copy.deepcopy(settings))
    config.architectures = [kind.__name__]
    return kind, config


def save_architecture(folder, model_type, **changes):
    """Saves the model, and returns it with eager attention. `model_type` may also be a class's name."""
    kind, config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        if (count := kind._from_config(copy.deepcopy(config)).num_parameters()) > _MOST_PARAMETERS:
            raise MemoryError(f"{model_type} still has {count} parameters")
    model = kind._from_config(config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    randomize(model).save_pretrained(folder)
    return model


def save_moe(folder):
    """For `every_kind`: an OLMoE, whose router runs in PyTorch."""
    settings = {"num_hidden_layers": 2, "max_position_embeddings": 512, "eos_token_id": None, "pad_token_id": None}
    save_architecture(folder, "olmoe", norm_topk_prob=True, **settings)
    return save_byte_tokenizer(folder)


def assert_matches(folder, model, prompts=_PROMPTS, **options):
    """Holds the fallback to the model's plain forward pass, with prompts that are chunked and pass any window."""
    outputs = generate(folder, prompts, 4, logits=True, **_FALLBACK | options)
    same_tokens, gaps = compare_logits(lambda x: model(x, attention_mask=torch.ones_like(x), use_cache=False), outputs)
    assert gaps.max() < TOLERANCE
    assert same_tokens


class _OnlyOnDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        on_host = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim and not x.is_meta]
        assert not on_host, f"{function} reads the host's memory"
        return function(*args, **kwargs or {})


def assert_can_be_captured(folder):
    """Runs a GPU's step in bfloat16 on tensors without values, where whatever would break a CUDA graph fails."""
    from headlong.kernels.cuda import CudaKernels
    from headlong.kernels.cuda.launching import Kernel

    options = EngineOptions(model_impl="transformers", max_model_len=64, max_num_seqs=2)
    (family, config), kernels = read_config(folder, options), CudaKernels(torch.bfloat16, "meta")
    model = family(config, Weights(open_checkpoint(folder, family, config, None), kernels), Lengths(64, 64))
    limits = fit_to_layers(wanted_limits(options, config, torch.device("cuda")), options, model, None, kernels.dtype)
    runner = ModelRunner(model, Eager(), limits, kernels.dtype)
    with mock.patch.object(Kernel, "__getitem__", lambda *_: lambda *_, **__: None), _OnlyOnDevice():
        runner.run_largest_step()


def randomize(model):
    """No weight keeps a neutral value, and attention, routing and logits are far from uniform."""
    generator, saved = torch.Generator().manual_seed(0), model.state_dict()
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if name not in saved or not weight.is_floating_point():
            continue
        if weight.ndim > 1:
            is_transposed = type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
            weight.data.normal_(0, 1.2 * weight.shape[0 if is_transposed else -1] ** -0.5, generator=generator)
        elif weight.ndim:
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return model.eval().requires_grad_(False)


def _shrink(settings):
    depth = next((settings[name] for name in _DEPTHS if settings.get(name)), None)
    small = {}
    for name, value in settings.items():
        if name in _DERIVED:
            continue
        if isinstance(value, dict) and name.endswith("config"):
            value = _shrink(value)
        elif isinstance(value, list) and len(value) == depth:  # by layer: the first, the last, and one of each kind
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            value = (kinds * _LAYERS)[: _LAYERS - 1] + value[-1:]
        elif name in _SMALL and ((type(value) is int and value > 0) or (value is None and name in _NEEDED)):
            value = _SMALL[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int:
            value = min(value, LLAMA["vocab_size"] - 1)
        small[name] = value
    if "kv_lora_rank" in small and "num_key_value_heads" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small | {name: True for name in ("is_decoder",) if name in small}
