"""Refuses options that do not suit the model or the device, before any weight is read."""

import dataclasses
import math

import msgspec
import torch

from headlong.loader.drafters import DraftHeadSpec
from headlong.models.base import Config
from headlong.types.errors import OptionError
from headlong.types.limits import Limits
from headlong.types.options import EngineOptions
from headlong.types.ranks import RankProfile

_MAY_DIFFER = (
    "threads", "gpu_memory_utilization", "draft_model", "download_dir", "tokenizer", "generation_config",
    "kv_cache_dir",
)  # fmt: skip


def choose_device(options: EngineOptions) -> torch.device:
    on_cpu = options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available())
    if options.quantization == "fp8" and (on_cpu or options.cpu_experts):
        raise OptionError("quantization=fp8 is not supported on a CPU; choose int8 or int4")
    if on_cpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise OptionError(f"device=cuda, but PyTorch {torch.__version__} finds no GPU")
    if torch.cuda.get_device_capability() < (8, 0):
        raise OptionError(
            f"{torch.cuda.get_device_name()} is older than Ampere, which the kernels need; use device=cpu"
        )
    for name in ("quantization", "kv_cache_dtype"):
        if getattr(options, name) == "fp8" and torch.cuda.get_device_capability() < (8, 9):
            raise OptionError(f"{name}=fp8 needs an Ada or Hopper GPU or later, not {torch.cuda.get_device_name()}")
    if options.deterministic and options.tensor_parallel_size > 2:
        raise OptionError("deterministic needs tensor_parallel_size of at most 2 on CUDA, as NCCL sums in any order")
    if options.numa_shards not in ("auto", 1):
        raise OptionError(f"numa_shards={options.numa_shards} is not supported on CUDA; it needs device=cpu")
    return torch.device("cuda")


def divides(config: Config, count: int) -> bool:
    """Whether the heads divide among `count` shards. KV heads may instead be replicated, each equally often."""
    if config.is_traced:
        return count == 1
    return all(
        heads % count == 0 and (shared % count == 0 or count % shared == 0) for heads, shared in config.head_counts
    )


def check_shards(options: EngineOptions, config: Config, numa_shards: int) -> None:
    if config.is_traced and options.num_ranks * numa_shards > 1:
        raise OptionError(
            "a model that runs through transformers is not divided among devices or nodes, "
            "so tensor_parallel_size, pipeline_parallel_size and numa_shards must be 1"
        )
    if not divides(config, options.tensor_parallel_size * numa_shards):
        sizes = {"tensor_parallel_size": options.tensor_parallel_size, "numa_shards": numa_shards}
        named = " times ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)
        (queries, key_values), *others = config.head_counts
        rest = "".join(f" and the {heads} of other layers, with {keys} for keys," for heads, keys in others)
        raise OptionError(
            f"the model's {queries} attention heads, with {key_values} for keys and values,{rest} "
            f"do not divide among {named}"
        )
    if options.pipeline_parallel_size > config.num_hidden_layers:
        raise OptionError(
            f"pipeline_parallel_size={options.pipeline_parallel_size} exceeds its {config.num_hidden_layers} layers"
        )
    if options.pipeline_parallel_size > config.last_cut + 1:
        raise OptionError(
            f"pipeline_parallel_size={options.pipeline_parallel_size} is too large: the layers from {config.last_cut} "
            "on must be in one stage, to share their KV cache"
        )
    if options.cpu_experts and not config.has_experts:
        raise OptionError("cpu_experts needs a model with routed experts")


def shared_settings(
    options: EngineOptions, config: Config, device: torch.device, drafter: DraftHeadSpec | None
) -> dict[str, str]:
    """The settings that all ranks must agree on. Their paths and their shares of a machine may differ."""
    settings = {name: value for name, value in dataclasses.asdict(options).items() if name not in _MAY_DIFFER}
    settings |= {"device": device.type, "lora_modules": sorted(options.lora_modules or ())}
    settings["a learned drafter"] = drafter and (drafter.kind.__name__, drafter.config)
    settings |= {f"a model with {name}": value for name, value in msgspec.structs.asdict(config).items()}
    return {name: str(value) for name, value in settings.items()}


def check_agreement(profiles: list[RankProfile]) -> None:
    for rank, profile in enumerate(profiles):
        for name, value in profiles[0].settings.items():
            if (other := profile.settings.get(name)) != value:
                raise OptionError(f"the ranks disagree: rank 0 has {name}={value}, and rank {rank} has {other}")


def check_draft(draft: Config, config: Config, limits: Limits) -> None:
    # Models of one family pad the same vocabulary to slightly different sizes.
    if abs(draft.vocab_size - config.vocab_size) > config.vocab_size // 500:
        raise OptionError(
            f"draft_model has a vocabulary of {draft.vocab_size} tokens, and the model of {config.vocab_size}"
        )
    if (draft.encoder, draft.source_length(limits.max_model_len)) != (config.encoder, limits.max_source_len):
        raise OptionError(
            "draft_model must take what the model takes: the same kind and length of encoder input, or none"
        )
    if config.context.short and not math.isinf(draft.context.embeddable):
        raise OptionError("draft_model must have rotary positions, as the model's depend on a sequence's length")


def check_draft_length(draft: Config, limits: Limits) -> None:
    if draft.context.embeddable < limits.max_model_len:
        raise OptionError(f"draft_model has only {draft.context.embeddable} positions; lower max_model_len to that")
