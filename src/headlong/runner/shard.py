"""Loads one shard of a model from its checkpoint, and warms up the stage that runs it."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from headlong.kernels.cpu import CpuKernels
from headlong.kernels.interface import Kernels
from headlong.layers.weights import Weights
from headlong.loader.cache_scales import scale_caches
from headlong.loader.checkpoint import Checkpoint, DummyWeights, open_checkpoint
from headlong.loader.drafters import DraftHeadSpec, blaming_draft_model, find_mtp, read_draft_head
from headlong.loader.filling import fill
from headlong.loader.pooling_head import attach_pooling_head
from headlong.loader.towers import TowerSpec, blaming_tower
from headlong.models.base import Config, Lengths, Model
from headlong.models.learned.base import DraftHead
from headlong.parallel.collectives import PipelineLink
from headlong.parallel.tensor_parallel import TensorParallelGroup
from headlong.runner.cuda_graphs import CudaGraphs
from headlong.runner.model_runner import ModelRunner, make_stage
from headlong.runner.replay import Eager, Recordings, Replayer
from headlong.runner.sizing import limits_for_drafting
from headlong.runner.stage import Stage
from headlong.types.errors import OptionError
from headlong.types.limits import Limits
from headlong.types.options import EngineOptions

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CACHE_DTYPES = DTYPES | {"fp8": torch.float8_e4m3fn}


def dtype_name(dtype: torch.dtype) -> str:
    return {dtype: name for name, dtype in CACHE_DTYPES.items()}[dtype]


class ModelFolder(NamedTuple):
    """A model that has yet to be loaded."""

    family: type[Model]
    config: Config
    folder: Path
    tower: TowerSpec | None = None

    def open(self, options: EngineOptions, device: torch.device) -> Checkpoint:
        if options.load_format == "dummy":
            return DummyWeights(DTYPES.get(self.config.dtype or "", torch.float32), device)
        return open_checkpoint(self.folder, self.family, self.config, DTYPES.get(options.dtype))


class Shard:
    """A shard's kernels and models during start-up. Call its methods from the thread that will run it."""

    models: list[Model]
    drafter: DraftHead | None = None  # the learned drafter, on the shard that samples
    drafter_kind: type[DraftHead] | None = None  # on every shard

    def __init__(
        self, options: EngineOptions, folders: list[ModelFolder], device: torch.device, threads: int, max_rows: int
    ) -> None:
        """`folders` has the target model, and then the draft model if this shard holds one."""
        self._options, self._folders = options, folders
        self._sources = [each.open(options, device) for each in folders]
        self.kernels: Kernels
        self._make_replayer: Callable[[], Replayer]
        chosen, stored = DTYPES.get(options.dtype), self._sources[0].dtype
        if device.type == "cuda":
            self.kernels, self._make_replayer = self._gpu_kernels(chosen, stored, threads, max_rows), CudaGraphs
            if options.enforce_eager:
                self._make_replayer = Eager
            self._matrix_dtype: torch.dtype | None = self.kernels.dtype
            cache_dtype = self.kernels.dtype
        else:
            self.kernels = kernels = CpuKernels(threads, exact=chosen is torch.float32)
            self._make_replayer = functools.partial(Recordings, kernels)
            # Widening to float32 is exact, so the kernels do it as they read and the weights stay small.
            self._matrix_dtype = None if chosen is torch.float32 else chosen
            cache_dtype = chosen or (torch.float32 if folders[0].config.is_bidirectional else torch.float16)
        source = self._sources[0]
        kept = source.format and self.kernels.accepts(source.format) and source.kind
        self.weights_kind = options.quantization or kept or dtype_name(self._matrix_dtype or stored)
        self.cache_dtype = CACHE_DTYPES.get(options.kv_cache_dtype, cache_dtype)

    def declare(self, tp_group: TensorParallelGroup, stage: tuple[int, int], lengths: Lengths) -> None:
        self.models = []
        for each, source, share in zip(
            self._folders, self._sources, [(tp_group, stage), (TensorParallelGroup(), (0, 1))], strict=False
        ):
            weights = dataclasses.replace(self._weights(source), tp_group=share[0], stage=share[1])
            self.models.append(model := each.family(each.config, weights, lengths))
            if tower := each.tower:  # held by every pipeline stage that takes one of its outputs
                own = dataclasses.replace(weights, held=model.own_layers.start < max(1, tower.config.num_additions))
                with blaming_tower():
                    model.tower = tower.kind(tower.config, own, each.config.hidden_size)
            attach_pooling_head(model, weights, each.folder)
            source.check_all_used(weights.parameters, each.config.unused)

    def find_mtp(self) -> DraftHeadSpec | None:
        return find_mtp(self.models[0], self._weights(self._sources[0]), self._options.speculate)

    def attach(self, drafter: DraftHeadSpec) -> None:
        """Adds a learned drafter. Every shard captures auxiliary hidden states, and the one that samples loads it."""
        model, source = self.models[0], self._sources[0]
        model.aux_layers, self.drafter_kind = drafter.aux_layers, drafter.kind
        drafter.kind.prepare(model)
        if not model.is_last or model.tp_group.index:
            return
        if not drafter.folder:  # it lies in the model's checkpoint, and is filled with the model
            weights = dataclasses.replace(self._weights(source), parameters=model.parameters)
            self.drafter = drafter.kind(drafter.config, weights, model)
            return
        with blaming_draft_model():
            if has_file := not isinstance(source, DummyWeights):
                source = read_draft_head(drafter.folder, drafter.kind)
            weights = self._weights(source)
            if has_file and self.kernels.device.type == "cpu" and self._options.dtype == "auto":
                # Reading its weights is most of a drafter's cost, and quantizing them cannot change the output.
                weights = dataclasses.replace(weights, quantization=weights.quantization or "int8")
            self.drafter = drafter.kind(drafter.config, weights, model)
            source.check_all_used(weights.parameters, [*drafter.kind.unused, "d2t", "t2d", "token_map"])
            fill(weights.parameters, source)

    def load(self) -> None:
        for model, source in zip(self.models, self._sources, strict=True):
            fill(model.parameters, source)
            scale_caches(model, self.cache_dtype)

    def start(self, limits: Limits, link: PipelineLink | None) -> Stage:
        model, options = self.models[0], self._options
        self._release_blocks()  # or a small KV cache would be carved from a block left by sizing, wasting the rest
        stage = make_stage(
            model,
            self._make_replayer() if model.tp_group.replayable else Eager(),
            limits,
            self.cache_dtype,
            link,
            self.drafter,
        )
        stage.warm_up(
            adapters=bool(options.lora_modules), drafts=options.speculate != "off" and limits.max_draft_nodes > 0
        )
        self._release_blocks()  # those left by the last eager run
        return stage

    def start_draft(self, limits: Limits) -> ModelRunner | None:
        if len(self.models) == 1:
            return None
        model = self.models[1]
        runner = ModelRunner(
            model, self._make_replayer(), limits_for_drafting(limits, model, self.cache_dtype), self.cache_dtype
        )
        runner.warm_up()
        return runner

    def _release_blocks(self) -> None:
        if self.kernels.device.type == "cuda":
            torch.cuda.empty_cache()

    def _weights(self, source: Checkpoint) -> Weights:
        quantization = self._options.quantization
        own = quantization if self.kernels.expert_kernels is self.kernels else None
        return Weights(source, self.kernels, self._matrix_dtype, own, expert_quantization=quantization)

    def _gpu_kernels(self, chosen: torch.dtype | None, stored: torch.dtype, threads: int, max_rows: int) -> Kernels:
        from headlong.kernels.cuda import CudaKernels  # imports Triton, which a CPU build of torch lacks
        from headlong.kernels.cuda.offload import OffloadingKernels

        dtype = chosen or stored
        if dtype is torch.float16 and any(each.config.overflows_float16 for each in self._folders):
            if chosen:
                raise OptionError(
                    "dtype=float16 is not supported for this model on CUDA, where it overflows; use bfloat16"
                )
            dtype = torch.bfloat16
        if (batch_invariant := self._options.deterministic) is None:  # an index must not depend on how it was built
            batch_invariant = self._folders[0].config.pooler is not None
        if self._options.cpu_experts:
            host = CpuKernels(threads, exact=chosen is torch.float32)
            return OffloadingKernels(dtype, host, max_rows, batch_invariant=batch_invariant)
        return CudaKernels(dtype, batch_invariant=batch_invariant)
