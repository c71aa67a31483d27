"""One shard's part of a step: gather the batch from the slots, run its layers, and commit the sampled tokens."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headlong.kernels.data import Batch, Samples
from headlong.loader.cache_scales import scale_caches
from headlong.loader.checkpoint import Checkpoint
from headlong.loader.filling import plan_refill
from headlong.models.base import FINAL, UNNORMALIZED, Model
from headlong.models.encoder_decoder import EncoderDecoder
from headlong.parallel.collectives import PipelineLink
from headlong.runner.adapters import AdapterPool
from headlong.runner.arena import Arena, floats, ints
from headlong.runner.cache_layout import PageLayout
from headlong.runner.encoding import EncoderPass
from headlong.runner.images import ImageRows, add_images, find_image_rows
from headlong.runner.kv_cache import PagedCache
from headlong.runner.numeric_build import describe_build
from headlong.runner.prompts import PromptFeed
from headlong.runner.replay import Replayer
from headlong.runner.state import DeviceState, StepShape
from headlong.runner.transfers import upload
from headlong.runner.vision import TowerPass
from headlong.types.errors import ModelError
from headlong.types.limits import Limits
from headlong.types.steps import DiskContents, Entry, Guidance, PendingStep, StepPlan, StepResult, Transfer

COMMON_DRAFT_ROWS = 128  # warm-up captures steps with drafts up to this size


class BatchHints(NamedTuple):
    """The kinds of entry that a `Batch` may have: prefill chunks, drafts and single rows."""

    chunks: bool
    drafts: bool
    singles: bool


class _Features(NamedTuple):
    """What a forward pass needs. Each combination has its own CUDA graphs, which leave out the unneeded kernels."""

    chunks: bool = False
    drafts: bool = False
    only_trees: bool = False
    adapters: bool = False
    expert_adapters: bool = False

    @property
    def hints(self) -> BatchHints:
        return BatchHints(self.chunks, self.drafts, singles=not self.only_trees)


class Stage:
    """Runs one shard's layers. `ModelRunner` extends it for the one shard that samples.

    The others get the sampled tokens by broadcast in the last pipeline stage, and from the engine in earlier ones.
    """

    _shape: StepShape  # of the last step to be launched
    _hints: BatchHints  # of that step's batch
    _added_columns = 0  # of that step's logits, beyond the model's vocabulary

    def __init__(
        self,
        model: Model,
        replayer: Replayer,
        limits: Limits,
        cache_dtype: torch.dtype,
        link: PipelineLink | None = None,
    ) -> None:
        config, kernels, logit_rows = model.config, model.kernels, limits.max_logit_rows
        self.limits, self._cache_dtype = limits, cache_dtype
        self.model, self._kernels, self._replayer, self._link = model, kernels, replayer, link
        self._state = DeviceState(limits, kernels.device)
        layout = PageLayout.of_stage(model, limits.tables, cache_dtype)
        self.cache = PagedCache(layout, kernels, self._state, limits)
        self._pools = [self.cache]  # whose pages have the same numbers
        self._prompts = PromptFeed(kernels, config, limits.max_num_batched_tokens)
        self._adapters = AdapterPool(model, limits)
        [self._received_samples] = Arena(
            kernels.device, Samples(ints(logit_rows), floats(logit_rows), floats(logit_rows), ints(logit_rows))
        ).groups
        self._uncommitted: deque[list[Entry]] = deque()
        self._makes_logits = model.is_last and not config.pooler
        if self._makes_logits:
            self._states = kernels.allocate(logit_rows, config.hidden_size)  # of the rows that need logits
            self._logits = kernels.allocate(logit_rows, config.vocab_size + limits.extra_vocab_size, torch.float32)
        if limits.num_stages > 1:  # the residual stream, as received from the previous stage and then as sent on
            dtype = torch.float32 if model.wide_stream else None
            self._stream = kernels.allocate(
                limits.max_num_batched_tokens, config.hidden_size + model.extra_width, dtype
            )
        self.aux_states = (
            kernels.allocate(limits.max_num_batched_tokens, len(model.aux_layers) * config.hidden_size)
            if model.aux_layers
            else None
        )
        self._encoder: EncoderPass | None = None
        self._encoded: Callable[[], dict[int, bytes]] | None = None
        if isinstance(model, EncoderDecoder):
            self._encoder = EncoderPass(model, replayer, self._adapters, self.cache.layers, limits)
        self._tower: TowerPass | None = None
        if model.tower and model.tower.held and limits.vision:
            self._tower = TowerPass(model.tower, limits.vision, self._adapters, limits)

    def forward(self, plan: StepPlan) -> None:
        model, state, limits, run = self.model, self._state, self.limits, self._replayer.run
        shape = self._shape = state.apply(plan)
        self._adapters.admit(plan)
        chunks = self._prompts.apply(plan, shape.first_rows, self._adapters.first_soft_id)
        self._prepare(plan)
        if self._tower and plan.images:
            self._tower.run(plan)
        self._encoded = self._encoder.run(plan.encodings) if self._encoder and plan.encodings else None
        adapted = self._arrange_adapters(plan.entries)
        features = _Features(True, True, False, *adapted)
        if self._kernels.uses_hints:
            only_trees = shape.has_drafts and all(entry.num_drafts for entry in plan.entries)
            features = _Features(shape.has_chunks, shape.has_drafts, only_trees, *adapted)
        self._hints = features.hints
        if self._link and not model.is_first:
            for x in self._pipeline_tensors:
                self._link.receive(x[: shape.num_rows])
        if images := find_image_rows(chunks):
            self._run_model(shape.num_rows, features, images)
        else:
            run(self._run_model, shape.num_rows, limits.max_num_batched_tokens, features)
        if self._link and not model.is_last:
            for x in self._pipeline_tensors:
                self._link.send(x[: shape.num_rows])
            self._uncommitted.append(plan.entries)
        elif shape.num_logits:
            self._make_outputs(plan.entries)

    def read_aux_states(self) -> tuple[Tensor, Tensor, Tensor]:
        """The slot, the index in its sequence and the auxiliary hidden states of each of the step's rows."""
        assert self.aux_states is not None
        rows = self._state.rows.first(self._shape.num_rows)
        return rows.slot, rows.place, self.aux_states[: self._shape.num_rows]

    def sample(self, guidance: Guidance | None = None) -> PendingStep:
        if count := self._shape.num_logits:
            self.model.tp_group.broadcast(self._received_samples.token[:count])
            self._commit_received(self._shape)
        return lambda: StepResult([])

    def commit(self, draws: list[int]) -> None:
        """Commits the oldest step that this stage has sent on. No later step has yet used its sampled tokens."""
        entries = self._uncommitted.popleft()
        if draws:
            upload(self._received_samples.token[: len(draws)], np.array(draws, np.int32))
            self._commit_received(self._state.restage(entries))

    def open_disk_cache(self, folder: str, max_bytes: int, identity: str) -> list[DiskContents]:
        model, group = self.model, self.model.tp_group
        tables = [(type(kind).__name__, kind.window) for kind in self.limits.tables]
        shard = describe_build(model), self._kernels.dtype, model.own_layers, group.index, group.count, tables
        return [
            pool.open_files(Path(folder), max_bytes, f"{identity} {shard} {number}")
            for number, pool in enumerate(self._pools)
        ]

    def transfer_pages(self, transfers: list[Transfer]) -> list[int]:
        return [page for pool in self._pools for page in pool.transfer(transfers, waits=True)]

    def plan_refill(self, source: Checkpoint, partial: bool) -> Callable[[], None]:
        """Checks new weights, and returns the function that writes them. No step may be in flight while that runs."""
        if self._adapters.tables:
            raise ModelError("an adapter that changes the embeddings or the head is loaded; unload it first")
        write = plan_refill(self.model.parameters, source, self.model.config.unused, partial=partial)

        def refill() -> None:
            write()
            self._adapters.refresh()
            if scale_caches(self.model, self._cache_dtype):  # graphs and recordings hold these scales by value
                self._replayer.clear()

        return refill

    def warm_up(self, *, adapters: bool = False, drafts: bool = False) -> None:
        """Compiles and captures the common routines on padding rows, so that no request waits for either."""
        limits, replayer = self.limits, self._replayer
        max_rows, max_logits = limits.max_num_batched_tokens, limits.max_logit_rows
        if self._encoder:
            self._encoder.warm_up()
        for rows, features in self._common_steps(adapters, drafts):
            replayer.prepare(self._run_model, rows, max_rows, features)
        for rows in replayer.sizes(max(limits.max_num_seqs, COMMON_DRAFT_ROWS * drafts), max_logits):
            if self._makes_logits:
                replayer.prepare(self._project, rows, max_logits, self.model.logit_cap)

    def run_largest_step(self) -> None:
        """Runs the largest step eagerly on padding, to measure its peak memory and compile every kernel."""
        if self._encoder:
            self._encoder.run_largest()
        if self._tower:
            self._tower.run_largest()
        # The fewest features as well as the most: with fewer temporaries, the allocator may split its blocks worse.
        most = _Features(True, self.limits.max_draft_nodes > 0, adapters=True, expert_adapters=True)
        for features in (_Features(chunks=True), most):
            self._run_model(self.limits.max_num_batched_tokens, features)
        if self._makes_logits:
            self._project(self.limits.max_logit_rows, self.model.logit_cap)

    @property
    def _pipeline_tensors(self) -> list[Tensor]:
        if self.aux_states is None or max(self.model.aux_layers) < 0:
            return [self._stream]
        return [self._stream, self.aux_states]

    def _common_steps(self, adapters: bool, drafts: bool) -> Iterator[tuple[int, _Features]]:
        limits, sizes, max_rows = self.limits, self._replayer.sizes, self.limits.max_num_batched_tokens
        for adapted in (False, True)[: 1 + adapters]:
            yield from ((rows, _Features(chunks=True, adapters=adapted)) for rows in sizes(max_rows, max_rows))
            yield from ((rows, _Features(adapters=adapted)) for rows in sizes(limits.max_num_seqs, max_rows))
        for rows in sizes(COMMON_DRAFT_ROWS, limits.max_logit_rows) if drafts else ():
            yield from ((rows, _Features(True, True, only_trees)) for only_trees in (False, True))

    def _prepare(self, plan: StepPlan) -> None:
        self.cache.prepare(plan)

    def _commit_received(self, shape: StepShape) -> None:
        state = self._state
        self._kernels.commit(state.slots, state.entries, self._received_samples, state.moves)
        if shape.has_drafts:
            self.cache.compact()

    def _arrange_adapters(self, entries: list[Entry]) -> tuple[bool, bool]:
        """Groups the step's rows by adapter. Returns whether any row has one, and whether any changes a MoE layer."""
        pool, state, prompts = self._adapters, self._state, self._prompts
        if not (rows := pool.group((entry.slot, entry.count + entry.num_drafts) for entry in entries)):
            return False, False
        pool.arrange(rows, embedded := pool.tables.changing("embedding", rows))
        if embedded:  # only the device knows the tokens
            live = state.rows.first(self._shape.num_rows)
            self._kernels.gather(state.slots, state.entries, prompts.positions, live, state.draws)
            pool.tables.embed("embedding", embedded, live.token, prompts.embeddings)
        return True, pool.changes_experts(rows)

    def _make_outputs(self, entries: list[Entry]) -> None:
        model, tables, count = self.model, self._adapters.tables, self._shape.num_logits
        runs = ((entry.slot, entry.num_logits) for entry in entries)
        changed = tables.changing("head", self._adapters.group(runs)) if tables else {}
        self._added_columns = tables.added_columns(changed)
        if tables.needs_base_logits(changed, count):
            self._replayer.run(self._project, count, self.limits.max_logit_rows, 0.0 if changed else model.logit_cap)
        if changed and model.tp_group.index == 0:
            width = model.config.vocab_size + self._added_columns
            tables.finish_logits(changed, self._states, self._logits[:count, :width])

    def _run_model(self, num_rows: int, features: _Features, images: Sequence[ImageRows] = ()) -> None:
        model, state, prompts = self.model, self._state, self._prompts
        rows, embeddings = state.rows.first(num_rows), prompts.embeddings[:num_rows]
        self._kernels.gather(state.slots, state.entries, prompts.positions, rows, state.draws)
        self.cache.plan_folds(rows)
        adapters = self._adapters.for_step(features.expert_adapters) if features.adapters else None
        chunks, drafts, singles = features.hints
        batch = Batch(
            rows, state.entries, self.cache.layers, chunks, drafts, embeddings, adapters, singles, self.cache.states
        )
        batch = self._complete_batch(batch)
        if images and self.limits.vision:
            batch = add_images(batch, images, model, self.limits.vision, self._tower)
        aux_states = None if self.aux_states is None else self.aux_states[:num_rows]
        stream, update = model(batch, None if model.is_first else self._stream[:num_rows], aux_states)
        if model.is_last:
            model.capture_aux(UNNORMALIZED, stream, update, aux_states)
            model.capture_aux(FINAL, states := model.norm(stream, update, batch), None, aux_states)
            self._keep(states, batch)
        else:
            self._kernels.add(stream, update, self._stream[:num_rows])

    def _complete_batch(self, batch: Batch) -> Batch:
        return batch

    def _keep(self, states: Tensor, batch: Batch) -> None:
        """Takes from the final hidden states what `_make_outputs` will need."""
        self._kernels.scatter_rows(states, batch.rows.logit_row, self._states)

    def _project(self, num_logits: int, cap: float) -> None:
        logits = self._logits[:num_logits, : self.model.config.vocab_size]
        self.model.logits(self._states[:num_logits], logits)
        if cap:
            self._kernels.soft_cap(logits, cap)
