"""From a model folder and options to a runner that is ready for its first step."""

import gc
from pathlib import Path

import torch

from headlong.execution.graphs import Graphs
from headlong.execution.replay import Recordings, Replayer
from headlong.kernels.cpu import CpuKernels
from headlong.kernels.interface import Kernels
from headlong.layers.weights import Weights
from headlong.models.checkpoint import Checkpoint, DummyWeights
from headlong.models.registry import read_config
from headlong.runner.machine import processor_name, usable_cores
from headlong.runner.runner import Runner
from headlong.runner.sizing import fit_to_memory, wanted_limits
from headlong.types.errors import OptionError
from headlong.types.messages import EngineInfo, ModelInfo
from headlong.types.options import EngineOptions

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def start_runner(folder: Path, options: EngineOptions) -> tuple[Runner, EngineInfo]:
    device = _choose_device(options)
    family, config = read_config(folder)
    chosen = _DTYPES.get(options.dtype)
    source = (
        DummyWeights(_DTYPES.get(config.dtype or "", torch.float32), device)
        if options.load_format == "dummy"
        else Checkpoint(folder)
    )

    kernels: Kernels
    replayer: Replayer
    if device.type == "cuda":
        from headlong.kernels.cuda import CudaKernels  # imports Triton, which a CPU build of torch lacks

        release_memory()
        kernels, replayer, hardware = CudaKernels(chosen or source.dtype), Graphs(), torch.cuda.get_device_name()
        weights_dtype: torch.dtype | None = kernels.dtype
        cache_dtype = kernels.dtype
    else:
        kernels = CpuKernels(options.threads or usable_cores())
        replayer, hardware = Recordings(kernels), f"{processor_name()} ({kernels.isa}, {kernels.threads} threads)"
        # Widening to float32 is exact, so the kernels do it as they read and the weights stay small.
        weights_dtype = None if chosen is torch.float32 else chosen
        cache_dtype = chosen or torch.float16
    cache_dtype = _DTYPES.get(options.kv_cache_dtype, cache_dtype)

    limits = wanted_limits(options, config, kernels)
    try:
        model = family(config, Weights(source, kernels, weights_dtype, options.quantization), limits.max_model_len)
        if isinstance(source, Checkpoint):
            source.check_all_read(model.unused)
        limits = fit_to_memory(limits, options, model, kernels, cache_dtype)
        runner = Runner(model, kernels, replayer, limits, cache_dtype)
        runner.warm_up(adapters=bool(options.lora_modules))
    except (MemoryError, OSError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise OptionError(
            f"the model and a step of {limits.max_num_batched_tokens} tokens exceed {hardware}'s memory"
        ) from None
    return runner, EngineInfo(
        device=device.type,
        hardware=hardware,
        weights_dtype=options.quantization or _name(weights_dtype or source.dtype),
        cache_dtype=_name(cache_dtype),
        model=ModelInfo(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            num_positions=model.num_positions,
            targets=[projection.target for projection in model.projections],
            adapter_dtype=_name(kernels.dtype),
        ),
        limits=limits,
    )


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
