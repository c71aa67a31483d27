"""Whether a model's weights can fit, judged from their files' sizes, and without importing PyTorch."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from headlong.loader.progress import format_bytes
from headlong.runner.machine import available_memory
from headlong.types.errors import OptionError
from headlong.types.options import EngineOptions
from headlong.workers.rendezvous import launched_rank

_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8.5, "fp8": 8, "int4": 4.5}
_UNLOADED_PARTS = ("text_config", "vision_config", "llm_config", "num_nextn_predict_layers")
_NVIDIA_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # the second under WSL
_LIST_CARDS = "import torch; print(*(torch.cuda.mem_get_info(i)[0] for i in range(torch.cuda.device_count())))"


class Memory(NamedTuple):
    """Free bytes."""

    host: int
    cards: list[int]

    @classmethod
    def measure(cls, *, cards: bool = True) -> "Memory":
        return cls(available_memory(), _measure_cards() if cards else [])

    def is_on_gpu(self, options: EngineOptions) -> bool:
        return bool(self.cards) and options.device != "cpu"

    def room(self, options: EngineOptions) -> int:
        """What an engine with these options may fill."""
        if not self.is_on_gpu(options):
            return self.host
        on_cards = int(sum(self.cards[: options.num_ranks]) * options.gpu_memory_utilization)
        return on_cards + (self.host if options.cpu_experts else 0)


def loaded_size(stored: int, config: Mapping[str, Any], options: EngineOptions) -> int:
    """About how many bytes weights take in memory, whose files have `stored`. If in doubt, it errs on the low side."""
    wanted = _BITS.get(options.quantization or options.dtype, 32)
    if options.quantization is None and (not config or config.get("quantization_config")):
        return stored  # quantized weights keep their size, whatever the dtype
    return int(stored * min(1, wanted / _BITS.get(_stored_dtype(config), 32 if config else 16)))


def check_fit(options: EngineOptions, name: str, stored: int, config: Mapping[str, Any]) -> None:
    """Refuses weights that are sure not to fit. `config` is their config.json, or empty for a GGUF file."""
    if options.num_ranks > 1 and launched_rank(options):  # other hosts hold a part
        return
    memory = Memory.measure(cards=options.device != "cpu")
    share = 0.8 if any(config.get(part) for part in _UNLOADED_PARTS) else 0.95  # files may hold more than is loaded
    if (size := loaded_size(stored, config, options)) * share <= (room := memory.room(options)):
        return
    place = "GPU memory" if memory.is_on_gpu(options) else "memory"
    remedies = ", or ".join(_remedies(memory, options, stored, config))
    raise OptionError(
        f"{name} does not fit, so it was not downloaded: its weights take {format_bytes(size)}, and "
        f"{format_bytes(room)} of {place} is free for them. Try {remedies}"
    )


def _remedies(memory: Memory, options: EngineOptions, stored: int, config: Mapping[str, Any]) -> list[str]:
    size, room, remedies = loaded_size(stored, config, options), memory.room(options), []
    if (bits := _BITS.get(_stored_dtype(config))) and not config.get("quantization_config"):
        for option, kind in ("dtype", "bfloat16"), ("quantization", "int8"), ("quantization", "int4"):
            if (smaller := stored * _BITS[kind] / bits) < room:
                remedies.append(f"{option}={kind} ({format_bytes(smaller)})")
    if memory.is_on_gpu(options):
        counts = (2**power for power in range(1, len(memory.cards).bit_length()))
        if count := next((n for n in counts if sum(memory.cards[:n]) * options.gpu_memory_utilization > size), 0):
            remedies.append(f"tensor_parallel_size={count}")
        has_experts = any("experts" in key and value for key, value in (config.get("text_config") or config).items())
        if has_experts and not options.cpu_experts and size < room + memory.host:
            remedies.append("cpu_experts")
        if size < memory.host:
            remedies.append("device=cpu")
    return [*remedies, "a smaller model or a smaller quantized file"]


def _stored_dtype(config: Mapping[str, Any]) -> str:
    places = (config, config.get("text_config") or {})
    return str(next((each[key] for each in places for key in ("dtype", "torch_dtype") if each.get(key)), ""))


def _measure_cards() -> list[int]:
    """In a child process, as CUDA would stay in this one, with memory on every card."""
    if not any(map(os.path.exists, _NVIDIA_DEVICES)):
        return []
    done = subprocess.run([sys.executable, "-P", "-c", _LIST_CARDS], capture_output=True, text=True)
    if done.returncode:
        raise OptionError(f"the GPUs' memory cannot be measured: {done.stderr.strip().rpartition(chr(10))[2]}")
    return [int(word) for word in done.stdout.split()]
