"""Settles an engine's limits. Those left unset shrink to fit those given, and to fit the memory."""

import torch
from msgspec.structs import replace

from headlong.execution.replay import Eager
from headlong.kernels.interface import Kernels
from headlong.layers.adapters import packed_size
from headlong.models.base import Config, Model
from headlong.runner.machine import available_memory
from headlong.runner.runner import Runner
from headlong.types.errors import OptionError
from headlong.types.options import EngineOptions
from headlong.types.steps import Limits

_CPU_CACHE_SHARE = 0.5  # of the memory that is available once the weights are loaded
_SPARE_LOGIT_ROWS = 256  # beyond one for each sequence: for scoring prompts, and for drafts
_CUDA_ADAPTER_SHARE = 0.01
_CUDA_SLACK = 1 << 30  # bytes, for the graphs themselves and for libraries' workspaces


def wanted_limits(options: EngineOptions, config: Config, kernels: Kernels) -> Limits:
    """The limits if memory were no object."""
    context, page_size, on_gpu = config.max_position_embeddings, kernels.page_size, kernels.device.type == "cuda"
    length = options.max_model_len or min(context, options.kv_cache_tokens or context)
    if length > context:
        raise OptionError(f"max_model_len={length} exceeds the model's context of {context} tokens")
    if length < 2:
        raise OptionError("max_model_len and kv_cache_tokens must be at least 2: one token in and one out")
    if options.kv_cache_tokens and options.kv_cache_tokens < length:
        raise OptionError(
            f"kv_cache_tokens={options.kv_cache_tokens} cannot hold one request of max_model_len={length}"
        )
    default_seqs, default_tokens = (256, 8192) if on_gpu else (64, 512)
    seqs = options.max_num_seqs or min(default_seqs, options.max_num_batched_tokens or default_seqs)
    pages = -(-options.kv_cache_tokens // page_size) if options.kv_cache_tokens else seqs * -(-length // page_size)
    tokens = options.max_num_batched_tokens or max(default_tokens, seqs)
    seqs = min(seqs, pages, tokens)  # more could never run
    if not options.max_model_len:
        length = min(length, (2**30 - 1) // seqs)
    if seqs * length >= 2**30:
        raise OptionError(f"max_num_seqs={seqs} times max_model_len={length} is too large; lower one of them")
    tokens = min(tokens, seqs * length, pages * page_size)
    return Limits(
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        max_logit_rows=min(tokens, seqs + _SPARE_LOGIT_ROWS),
        num_pages=pages,
        page_size=page_size,
        max_steps_in_flight=2 if on_gpu else 1,  # on a CPU, planning ahead would only take a core from the step
        max_loras=options.max_loras,
    )


def fit_to_memory(
    limits: Limits, options: EngineOptions, model: Model, kernels: Kernels, cache_dtype: torch.dtype
) -> Limits:
    limits = replace(limits, max_lora_rank=_largest_rank(options, model, kernels))
    token_bytes = 2 * model.config.num_hidden_layers * model.heads.key_values * model.heads.dim * cache_dtype.itemsize
    if kernels.device.type == "cuda":
        spare = _spare_gpu_memory(Runner(model, kernels, Eager(), replace(limits, num_pages=1), cache_dtype), options)
    else:
        spare = int(available_memory() * (1 if options.kv_cache_tokens else _CPU_CACHE_SHARE))
    pages = min(spare // token_bytes, 2**31 - 1) // limits.page_size  # cells are numbered in int32
    if pages >= limits.num_pages:
        return limits
    tokens = max(pages, 0) * limits.page_size
    if options.kv_cache_tokens:
        raise OptionError(f"kv_cache_tokens={options.kv_cache_tokens} does not fit in memory; {tokens} tokens do")
    if options.max_model_len and options.max_model_len > tokens:
        raise OptionError(f"max_model_len={options.max_model_len} does not fit in memory; {tokens} tokens do")
    if not tokens:
        raise OptionError("the weights leave no memory for the cache; on a GPU, raise gpu_memory_utilization")
    return replace(limits, num_pages=pages, max_model_len=min(limits.max_model_len, tokens))


def _largest_rank(options: EngineOptions, model: Model, kernels: Kernels) -> int:
    targets = [projection.target for projection in model.projections]
    most = 2**31 - 1  # values in one adapter, whose offsets are int32
    if rank := options.max_lora_rank:
        if packed_size(targets, rank) > most:
            raise OptionError(f"max_lora_rank={rank} is too large for this model")
        return rank
    if kernels.device.type == "cuda":  # on a CPU, room for adapters costs nothing until it is used
        budget = torch.cuda.get_device_properties().total_memory * _CUDA_ADAPTER_SHARE
        most = min(most, int(budget / options.max_loras / kernels.dtype.itemsize))
    return next((rank for rank in (256, 128, 64, 32) if packed_size(targets, rank) <= most), 16)


def _spare_gpu_memory(probe: Runner, options: EngineOptions) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    probe.run_largest_step()
    step_bytes = torch.cuda.max_memory_reserved() - before
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    allowed = min(free, int(total * options.gpu_memory_utilization) - torch.cuda.memory_reserved())
    return allowed - 2 * step_bytes - _CUDA_SLACK  # once for the graphs, and once for the eager run before a capture
