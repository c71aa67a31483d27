"""Tensor parallelism across a rank's NUMA nodes: a pinned thread for each shard, behind one runner."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from headlong.kernels.cpu import CpuKernels, ShardBarrier
from headlong.kernels.interface import Kernels
from headlong.loader.checkpoint import Checkpoint
from headlong.models.base import Config
from headlong.parallel.numa import NestedGroup, NumaGroup
from headlong.parallel.tensor_parallel import TensorParallelGroup
from headlong.runner.compatibility import check_shards, divides
from headlong.runner.isolation import keep_denormals
from headlong.runner.machine import Core, count_nodes, split_cores
from headlong.runner.stage import Stage
from headlong.threads import FixedPool
from headlong.types.options import EngineOptions
from headlong.types.steps import COLLECTIVE_METHODS, GATHERED_METHODS

T = TypeVar("T")


def plan_shards(options: EngineOptions, config: Config, device: torch.device, cores: list[Core]) -> list[list[Core]]:
    """The cores of each of a rank's NUMA shards. Refuses a number of shards that the model does not divide among."""
    if (count := options.numa_shards) == "auto":
        nodes = count_nodes(cores)  # used only for a single rank, as ranks on different hosts could disagree on it
        count = nodes if device.type == "cpu" and options.num_ranks == 1 and divides(config, nodes) else 1
    check_shards(options, config, count)
    return split_cores(cores, count)


class ShardWorkers:
    """Each thread is pinned first, so its kernel thread pool and the memory that the pool touches stay on its node."""

    def __init__(self, cpu_sets: Sequence[Sequence[int]]) -> None:
        self.barrier = ShardBarrier(len(cpu_sets))
        self._threads = [FixedPool("shard", 1) for _ in cpu_sets]
        self.each(lambda shard: _prepare_thread(cpu_sets[shard]))

    def each(self, work: Callable[[int], T]) -> list[T]:
        """Runs work(shard) on every shard at once."""
        causes: list[BaseException] = []

        def guarded(shard: int) -> T:
            try:
                return work(shard)
            except BaseException as error:
                causes.append(error)
                self.barrier.abandon()  # or the other shards would wait for this one forever
                raise

        try:
            tasks = [thread.submit(functools.partial(guarded, shard)) for shard, thread in enumerate(self._threads)]
        except BaseException:  # as when the interpreter is exiting
            self.barrier.abandon()
            raise
        if any([task.exception() for task in tasks]):  # noqa: C419 (it waits for all)
            raise causes[0]
        return [task.result() for task in tasks]

    def first(self, work: Callable[[], T]) -> T:
        return self._threads[0].submit(work).result()

    def tp_group(self, shard: int, kernels: Kernels, ranks: TensorParallelGroup) -> TensorParallelGroup:
        """A shard's group: these shards, within each of `ranks`."""
        if len(self._threads) == 1:
            return ranks
        assert isinstance(kernels, CpuKernels)
        own = NumaGroup(self.barrier, shard, len(self._threads), kernels)
        return own if ranks.alone else NestedGroup(own, ranks)


class ShardedRunner:
    """A `RankRunner` whose calls run on the shards' threads. The first shard's result is returned."""

    def __init__(self, workers: ShardWorkers, stages: Sequence[Stage]) -> None:
        self.limits = stages[0].limits
        self._workers, self._stages = workers, stages

    def plan_refill(self, source: Checkpoint, partial: bool) -> Callable[[], object]:
        """Checks in the caller's thread, as an error in a shard's would abandon the barrier."""
        refills = [stage.plan_refill(source, partial) for stage in self._stages]
        return lambda: self._workers.each(lambda shard: refills[shard]())

    def __getattr__(self, method: str) -> Callable[..., Any]:
        first = getattr(self._stages[0], method)

        def on_each(*arguments: Any) -> list[Any]:
            return self._workers.each(lambda shard: getattr(self._stages[shard], method)(*arguments))

        if method in GATHERED_METHODS:
            return lambda *arguments: [item for own in on_each(*arguments) for item in own]
        if method in COLLECTIVE_METHODS:
            return lambda *arguments: on_each(*arguments)[0]
        return lambda *arguments: self._workers.first(lambda: first(*arguments))


def _prepare_thread(cpus: Sequence[int]) -> None:
    keep_denormals()
    if hasattr(os, "sched_setaffinity"):  # on Linux, it binds only the calling thread
        os.sched_setaffinity(0, cpus)
