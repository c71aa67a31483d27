"""From a model folder and options to a runner that is ready for its first step."""

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from headlong.execution.graphs import Graphs
from headlong.execution.replay import Recordings, Replayer
from headlong.kernels.cpu import CpuKernels
from headlong.kernels.interface import Kernels
from headlong.layers.weights import Weights
from headlong.models.checkpoint import Checkpoint, DummyWeights
from headlong.models.registry import read_config
from headlong.runner.machine import processor_name, trim_heap, usable_cores
from headlong.runner.runner import Runner
from headlong.runner.sizing import fit_to_memory, limits_for_drafting, position_lengths, wanted_limits
from headlong.types.errors import OptionError
from headlong.types.messages import EngineInfo, ModelInfo
from headlong.types.options import EngineOptions

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Runners(NamedTuple):
    target: Runner
    info: EngineInfo
    draft: Runner | None


def start_runner(folder: Path, options: EngineOptions) -> Runners:
    """`options.draft_model` must be a folder."""
    device, chosen = _choose_device(options), _DTYPES.get(options.dtype)
    folders = [folder, *([Path(options.draft_model)] if options.draft_model else [])]
    families, configs = zip(*map(read_config, folders), strict=True)
    config = configs[0]
    if (
        abs(configs[-1].vocab_size - config.vocab_size) > config.vocab_size // 500
    ):  # sizes of one family differ in padding
        raise OptionError(
            f"draft_model has a vocabulary of {configs[-1].vocab_size} tokens, and the model of {config.vocab_size}"
        )
    sources = [
        DummyWeights(_DTYPES.get(own.dtype or "", torch.float32), device)
        if options.load_format == "dummy"
        else Checkpoint(path, family.renames, own.quantization_config, chosen or torch.bfloat16)
        for path, family, own in zip(folders, families, configs, strict=True)
    ]

    kernels: Kernels
    make_replayer: Callable[[], Replayer]
    if device.type == "cuda":
        from headlong.kernels.cuda import CudaKernels  # imports Triton, which a CPU build of torch lacks

        release_memory()
        dtype = chosen or sources[0].dtype
        if dtype is torch.float16 and any(own.overflows_float16 for own in configs):
            if chosen:
                raise OptionError(
                    "dtype=float16 is not supported for this model on CUDA, where it overflows; use bfloat16"
                )
            dtype = torch.bfloat16
        kernels, make_replayer, hardware = CudaKernels(dtype), Graphs, torch.cuda.get_device_name()
        weights_dtype: torch.dtype | None = kernels.dtype
        cache_dtype = kernels.dtype
    else:
        kernels = CpuKernels(options.threads or usable_cores())
        make_replayer = functools.partial(Recordings, kernels)
        hardware = f"{processor_name()} ({kernels.isa}, {kernels.threads} threads)"
        # Widening to float32 is exact, so the kernels do it as they read and the weights stay small.
        weights_dtype = None if chosen is torch.float32 else chosen
        cache_dtype = chosen or torch.float16
    cache_dtype = _DTYPES.get(options.kv_cache_dtype, cache_dtype)

    limits, models, draft = wanted_limits(options, config, kernels), [], None
    if (configs[-1].encoder, configs[-1].source_length(limits.max_model_len)) != (
        config.encoder,
        limits.max_source_len,
    ):
        raise OptionError(
            "draft_model must take what the model takes: the same kind and length of encoder input, or none"
        )
    if configs[-1].most_positions < limits.max_model_len:
        raise OptionError(f"draft_model has only {configs[-1].most_positions} positions; lower max_model_len to that")
    try:
        for family, own, source in zip(families, configs, sources, strict=True):
            weights = Weights(source, kernels, weights_dtype, options.quantization)
            models.append(family(own, weights, position_lengths(options, config, limits)))
            if isinstance(source, Checkpoint):
                source.check_all_read(own.unused)
        trim_heap()
        model, limits = models[0], fit_to_memory(limits, options, models, kernels, cache_dtype)
        runner = Runner(model, kernels, make_replayer(), limits, cache_dtype)
        runner.warm_up(
            adapters=bool(options.lora_modules), drafts=options.speculate != "off" and limits.max_draft_nodes > 0
        )
        if options.draft_model:
            draft = Runner(models[1], kernels, make_replayer(), limits_for_drafting(limits, configs[1]), cache_dtype)
            draft.warm_up()
    except (MemoryError, OSError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise OptionError(
            f"the model and a step of {limits.max_num_batched_tokens} tokens exceed {hardware}'s memory"
        ) from None
    info = EngineInfo(
        device=device.type,
        hardware=hardware,
        weights_dtype=options.quantization or _name(weights_dtype or sources[0].dtype),
        cache_dtype=_name(cache_dtype),
        model=ModelInfo(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            num_positions=model.lengths.positions,
            targets=[projection.target for projection in model.projections],
            adapter_dtype=_name(kernels.dtype),
            renames=dict(model.renames),
            unused=config.unused,
            encoder=config.encoder,
        ),
        limits=limits,
    )
    return Runners(runner, info, draft)


def release_memory() -> None:
    """Returns to the driver what PyTorch still holds for runners that are gone."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _choose_device(options: EngineOptions) -> torch.device:
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise OptionError(f"device=cuda, but PyTorch {torch.__version__} finds no GPU")
    for name in ("quantization", "deterministic", "threads"):
        if value := getattr(options, name):
            raise OptionError(f"{name}={value} is not supported on CUDA; it needs device=cpu")
    return torch.device("cuda")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
