"""Divides memory among several models, once and for all.

An engine left to itself takes what is free for its KV cache. Here each is given a size, so that its context does not
depend on which others happen to be loaded.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from headlong.api.memory import Memory, loaded_size
from headlong.loader.files import is_gguf, weight_files
from headlong.loader.gguf.header import read_parts
from headlong.loader.overrides import read_raw_config
from headlong.types.options import EngineOptions

_HOST_SHARE = 0.9
_LEAST_CACHE_SHARE = 0.1
# Bytes for an engine besides weights and KV cache: PyTorch and a step's buffers, and on a GPU its context and graphs.
_HOST_OVERHEAD, _GPU_OVERHEAD = 2**29, 2**32


class Claim(NamedTuple):
    """What a model takes while it is loaded. On GPUs it is bytes of the first card, where every engine has a rank."""

    on_gpu: bool
    size: int
    room: int  # for all models in that memory
    cache_bytes: int | None  # None if it has the memory to itself


def weigh(folder: Path, options: EngineOptions) -> int:
    """The bytes that a model's weights take when loaded."""
    if is_gguf(folder):
        return loaded_size(sum(part.path.stat().st_size for part in read_parts(folder)), {}, options)
    stored = 0 if options.load_format == "dummy" else sum(path.stat().st_size for path in weight_files(folder))
    return loaded_size(stored, read_raw_config(folder, options.hf_overrides), options)


def divide(memory: Memory, models: Sequence[tuple[int, EngineOptions]]) -> list[Claim]:
    """`models` has the bytes of each one's weights. What all of them leave is shared equally by their KV caches."""
    places = [memory.is_on_gpu(options) for _, options in models]
    fixed = [
        weights // options.num_ranks + _GPU_OVERHEAD if on_gpu else weights + _HOST_OVERHEAD * options.num_ranks
        for (weights, options), on_gpu in zip(models, places, strict=True)
    ]
    claims = []
    for (_, options), on_gpu, own in zip(models, places, fixed, strict=True):
        room = int(memory.cards[0] * options.gpu_memory_utilization if on_gpu else memory.host * _HOST_SHARE)
        sharing = [size for size, place in zip(fixed, places, strict=True) if place == on_gpu]
        ranks = 1 if on_gpu else options.num_ranks  # that share this memory
        share = max((room - sum(sharing)) // len(sharing), int(room * _LEAST_CACHE_SHARE)) // ranks
        cache = options.kv_cache_memory_bytes or share
        size = own + cache * ranks
        claims.append(Claim(on_gpu, size, room, cache) if size <= room else Claim(on_gpu, room, room, None))
    return claims
