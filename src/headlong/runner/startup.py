"""Starts one rank from a model folder and options: connects, loads the weights, sizes the KV cache and warms up."""

import contextlib
import dataclasses
import gc
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch
from msgspec.structs import replace

from headlong.kernels.cpu import CpuKernels
from headlong.loader.config import read_config
from headlong.loader.drafters import find_draft_head
from headlong.loader.towers import find_tower
from headlong.parallel.collectives import NO_GROUPS, connect, exchange_profiles
from headlong.runner import compatibility
from headlong.runner.isolation import keep_denormals
from headlong.runner.machine import cpus_of, processor_name, read_cores, split_cores, trim_heap, usable_cores
from headlong.runner.model_runner import ModelRunner
from headlong.runner.model_sizes import count_sizes
from headlong.runner.numa import ShardedRunner, ShardWorkers, plan_shards
from headlong.runner.shard import ModelFolder, Shard, dtype_name
from headlong.runner.sizing import fit_to_layers, fit_to_memory, position_lengths, wanted_limits
from headlong.types.adapters import NormTarget
from headlong.types.errors import OptionError
from headlong.types.limits import Limits, least_of
from headlong.types.messages import EngineInfo, ModelInfo
from headlong.types.options import EngineOptions
from headlong.types.ranks import RankInfo, RankProfile
from headlong.types.steps import RankRunner

T = TypeVar("T")
_ALONE = RankInfo()


class Runners(NamedTuple):
    target: RankRunner
    info: EngineInfo
    draft: ModelRunner | None


def start_runner(
    folder: Path,
    options: EngineOptions,
    rank_info: RankInfo = _ALONE,
    store: Any = None,
    agree: Callable[[Limits], Limits] = lambda limits: limits,
    *,
    aux_layers: tuple[int, ...] = (),
    report: Callable[[str], None] = lambda stage: None,
) -> Runners:
    """`options.draft_model` must be a folder. Several ranks find each other by a `store`, and `agree` on the limits.

    With no learned drafter, `aux_layers` are layers whose states the caller will read. `report` is told each stage.
    """
    keep_denormals()
    device = compatibility.choose_device(options)
    family, config = read_config(folder, options)
    folders = [ModelFolder(family, config, folder, tower := find_tower(folder, family, config, options))]
    draft_folder = Path(options.draft_model) if options.draft_model else None
    drafter = find_draft_head(draft_folder, config) if draft_folder else None
    if draft_folder and not drafter and rank_info.rank == 0:
        own_options = dataclasses.replace(options, model_impl="auto", runner="generate", hf_overrides=None)
        folders.append(ModelFolder(*read_config(draft_folder, own_options), draft_folder))
    settings = compatibility.shared_settings(options, config, device, drafter)
    sharing_ranks = [0] if store is None else _find_ranks_sharing_cores(rank_info, store, settings)
    limits = wanted_limits(options, config, device, tower.config if tower else None)
    cores = split_cores(read_cores(), len(sharing_ranks))[sharing_ranks.index(rank_info.rank)]
    shares = plan_shards(options, config, device, cores)
    if len(folders) > 1:
        compatibility.check_draft(folders[1].config, config, limits)
    if device.type == "cuda":
        if rank_info.num_ranks > 1:
            torch.cuda.set_device(rank_info.local_rank % torch.cuda.device_count())
        release_memory()
    groups = NO_GROUPS if store is None else connect(rank_info, store, device, len(shares))
    workers = ShardWorkers([cpus_of(cores) for cores in shares]) if len(shares) > 1 else None
    threads = options.threads or max(1, min(sum(map(len, shares)), usable_cores() // len(sharing_ranks)))
    lengths, max_rows = position_lengths(options, config, limits), limits.max_num_batched_tokens

    def each(work: Callable[[int], T]) -> list[T]:
        return workers.each(work) if workers else [work(0)]

    def declare(index: int) -> Shard:
        own = folders if index == 0 else folders[:1]
        shard = Shard(options, own, device, max(1, (threads + index) // len(shares)), max_rows)
        ranks = groups.tp_group(shard.kernels)
        tp_group = workers.tp_group(index, shard.kernels, ranks) if workers else ranks
        shard.declare(tp_group, (rank_info.stage, rank_info.num_stages), lengths)
        shard.models[0].aux_layers = aux_layers
        if learned := drafter if draft_folder else shard.find_mtp():
            shard.attach(learned)
        return shard

    with _explain_out_of_memory(device, max_rows):
        report("Loading the weights")
        shards = each(declare)
        limits = fit_to_layers(limits, options, shards[0].models[0], shards[0].drafter_kind, shards[0].cache_dtype)
        if len(folders) > 1:  # only now, as the KV cache may have shortened max_model_len
            compatibility.check_draft_length(folders[1].config, limits)
        each(lambda i: shards[i].load())
        trim_heap()
        report("Sizing the KV cache" if device.type == "cpu" else "Compiling kernels and sizing the KV cache")
        sharing = groups.num_sharing * len(shares)
        proposals = each(
            lambda i: fit_to_memory(
                limits, options, shards[i].models, shards[i].drafter, shards[i].cache_dtype, sharing, len(shares)
            )
        )
        agreed = agree(least_of(proposals))
        report("Warming up")
        stages = each(lambda i: shards[i].start(agreed, groups.link(i)))
        draft = shards[0].start_draft(agreed)
    info = _describe(shards, options, agreed, _hardware(shards, rank_info))
    return Runners(cast(RankRunner, ShardedRunner(workers, stages) if workers else stages[0]), info, draft)


def release_memory() -> None:
    """Returns to the driver what PyTorch still holds for runners that are gone."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _find_ranks_sharing_cores(rank_info: RankInfo, store: Any, settings: dict[str, str]) -> list[int]:
    """The ranks that share this one's CPUs and so must divide them, unless a launcher has bound each to its own."""
    own = RankProfile(f"{socket.gethostname()} {cpus_of(read_cores())}", settings)
    profiles = exchange_profiles(rank_info, store, own)
    compatibility.check_agreement(profiles)
    return [rank for rank, profile in enumerate(profiles) if profile.processors == own.processors]


@contextlib.contextmanager
def _explain_out_of_memory(device: torch.device, max_rows: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        name = (
            torch.cuda.get_device_name()
            if isinstance(error, torch.OutOfMemoryError) and device.type == "cuda"
            else "this machine"
        )
        raise OptionError(f"the model and a step of {max_rows} tokens exceed {name}'s memory") from None


def _hardware(shards: list[Shard], rank_info: RankInfo) -> str:
    hosts = [own for shard in shards if isinstance(own := shard.kernels.expert_kernels, CpuKernels)]
    parts = [torch.cuda.get_device_name()] if shards[0].kernels.device.type == "cuda" else []
    if hosts:
        numa = f" in {len(hosts)} NUMA shards" if len(hosts) > 1 else ""
        parts.append(f"{processor_name()} ({hosts[0].isa}, {sum(host.threads for host in hosts)} threads{numa})")
    return (f"{rank_info.num_ranks} ranks of " if rank_info.num_ranks > 1 else "") + " and ".join(parts)


def _describe(shards: list[Shard], options: EngineOptions, limits: Limits, hardware: str) -> EngineInfo:
    shard = shards[0]
    model, config = shard.models[0], shard.models[0].config
    return EngineInfo(
        device=shard.kernels.device.type,
        hardware=hardware,
        weights_dtype=shard.weights_kind,
        cache_dtype=dtype_name(shard.cache_dtype),
        model=ModelInfo(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            num_positions=model.lengths.positions,
            short_context=model.lengths.short_context,
            targets=[projection.target for projection in model.projections],
            experts=[replace(part.target, interleaved=model.interleaves_experts) for part in model.experts],
            norms=[NormTarget(name, len(norm.weight), norm.bias is not None) for name, norm, *_ in model.norms],
            tables=model.tables,
            adapter_dtype=dtype_name(shard.kernels.dtype),
            renames=dict(model.renames),
            unused=config.unused,
            encoder=config.encoder,
            fallback=model.fallback,
            pooler=config.pooler,
            has_token_types=getattr(config, "type_vocab_size", 0) > 1,
        ),
        limits=limits,
        threads=shard.kernels.threads if isinstance(shard.kernels, CpuKernels) else 0,
        numa_shards=len(shards),
        sizes=count_sizes(model, shard.cache_dtype),
    )
