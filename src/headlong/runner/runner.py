"""One step on one rank: gather from the slots, run the model, sample, and commit to the slots."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from msgspec.structs import replace

from headlong.decoding.sampler import Needs, Sampler
from headlong.execution.adapters import AdapterPool
from headlong.execution.layout import lay_out
from headlong.execution.prompts import PromptFeed
from headlong.execution.replay import Replayer
from headlong.execution.state import DeviceState, StepShape
from headlong.kernels.data import Batch
from headlong.kernels.interface import Kernels
from headlong.models.base import Model
from headlong.models.encoder_decoder import EncoderDecoder
from headlong.runner.encoding import EncoderPass
from headlong.types.steps import Entry, Guidance, Limits, Node, PendingStep, StepPlan

_COMMON_DRAFT_ROWS = 128
_COMMON_NEEDS = (Needs(), Needs(filters=True), Needs(filters=True, logprobs=True))


class _Features(NamedTuple):
    """Of a forward pass. Each set has graphs of its own, which leave out the kernels that it cannot need."""

    chunks: bool = False
    drafts: bool = False
    only_trees: bool = False
    adapters: bool = False


class Runner:
    """Only `read_logits` and `peek` wait for a GPU, so the next step can be launched before this one is read."""

    _step: tuple[list[Entry], StepShape, Needs]  # the one between its `forward` and its `sample`

    def __init__(
        self, model: Model, kernels: Kernels, replayer: Replayer, limits: Limits, cache_dtype: torch.dtype
    ) -> None:
        config = model.config
        self.limits = limits
        layout = lay_out(config.windows, limits.windows)
        self.cache = kernels.allocate_cache(layout.depth, limits.num_pages, config.cache_shape, cache_dtype)
        self._model = model
        self._kernels = kernels
        self._replayer = replayer
        self._state = DeviceState(limits, kernels.device)
        self._layer_caches = layout.views(self.cache, self._state.page_tables)
        self._prompts = PromptFeed(kernels, config, limits.max_num_batched_tokens)
        self._adapters = AdapterPool(kernels, model.projections, limits)
        self._sampler = Sampler(kernels, self._state, self.cache, limits, config.vocab_size)
        self._states = kernels.allocate(limits.max_logit_rows, config.hidden_size)  # of the rows that need logits
        self._encoder: EncoderPass | None = None
        self._encoded: Callable[[], dict[int, bytes]] | None = None
        if isinstance(model, EncoderDecoder):
            table, lengths = self._state.source_table, self._state.source_lengths
            self._layer_caches += [self.cache.layer(i, table)._replace(lengths=lengths) for i in range(layout.depth)]
            self._encoder = EncoderPass(model, replayer, self._adapters, self._layer_caches, limits)

    def forward(self, plan: StepPlan) -> None:
        state, limits, run = self._state, self.limits, self._replayer.run
        shape = state.apply(plan)
        self._prompts.apply(plan, shape.first_rows)
        self._adapters.admit(plan)
        self._encoded = self._encoder.run(plan.encodings) if self._encoder and plan.encodings else None
        adapted = self._adapters.arrange((entry.slot, entry.count + entry.num_drafts) for entry in plan.entries)
        if plan.page_copies:
            self._kernels.copy_pages(self.cache, state.copies)
        features = _Features(chunks=True, drafts=True, adapters=adapted)
        if self._kernels.uses_promises:
            only_trees = shape.has_drafts and all(entry.draft for entry in plan.entries)
            features = _Features(shape.has_chunks, shape.has_drafts, only_trees, adapted)
        run(self._run_model, shape.num_rows, limits.max_num_batched_tokens, features)
        if shape.num_logits:
            run(self._project, shape.num_logits, limits.max_logit_rows)
        self._step = plan.entries, shape, self._sampler.apply(plan, shape)

    def read_logits(self, nodes: list[Node]) -> list[bytes]:
        return self._sampler.read_logits(nodes, self._step[1])

    def peek(self, guidance: Guidance, nodes: list[Node]) -> list[int | None]:
        entries, shape, needs = self._step
        self._sampler.guide(guidance, shape)
        self._sampler.draw(shape.num_logits, needs._replace(exposure=False))  # which would spoil the logits
        self._sampler.resample(entries, shape)
        return self._sampler.read_draws(nodes, shape)

    def sample(self, guidance: Guidance | None = None) -> PendingStep:
        (entries, shape, needs), sampler = self._step, self._sampler
        if guidance:
            sampler.guide(guidance, shape)
        if shape.has_drafts and any(entry.draft and entry.draft.rejection for entry in entries):
            sampler.draw(shape.num_logits, needs)
            sampler.resample(entries, shape)
            sampler.commit(shape.num_logits, needs, True)
        elif shape.num_logits:
            self._replayer.run(self._choose, shape.num_logits, self.limits.max_logit_rows, needs, shape.has_drafts)
        pending, encoded = sampler.fetch(entries, shape, needs), self._encoded
        return (lambda: replace(pending(), encoded=encoded())) if encoded else pending

    def warm_up(self, *, adapters: bool = False, drafts: bool = False) -> None:
        """Runs the common stages on nothing but padding, so that no request waits for a compiler or a capture."""
        limits, replayer = self.limits, self._replayer
        max_rows, max_logits = limits.max_num_batched_tokens, limits.max_logit_rows
        if self._encoder:
            self._encoder.warm_up()
        batch_sizes = replayer.sizes(limits.max_num_seqs, max_rows)
        for adapted in (False, True)[: 1 + adapters]:
            for rows in replayer.sizes(max_rows, max_rows):
                replayer.run(self._run_model, rows, max_rows, _Features(chunks=True, adapters=adapted))
            for rows in batch_sizes:
                replayer.run(self._run_model, rows, max_rows, _Features(adapters=adapted))
        for rows in replayer.sizes(min(limits.max_num_seqs, max_logits), max_logits):
            replayer.run(self._project, rows, max_logits)
            for needs in _COMMON_NEEDS:
                replayer.run(self._choose, rows, max_logits, needs, False)
        for rows in replayer.sizes(_COMMON_DRAFT_ROWS, max_logits) if drafts else ():
            for only_trees in (False, True):
                replayer.run(self._run_model, rows, max_rows, _Features(True, True, only_trees))
            replayer.run(self._project, rows, max_logits)
            for needs in _COMMON_NEEDS:
                replayer.run(self._choose, rows, max_logits, needs, True)

    def run_largest_step(self) -> None:
        """Eagerly and on padding. This finds how much memory a step needs, and compiles every kernel."""
        has_drafts = self.limits.max_draft_nodes > 0
        if self._encoder:
            self._encoder.run_largest()
        self._run_model(self.limits.max_num_batched_tokens, _Features(True, has_drafts, adapters=True))
        self._project(self.limits.max_logit_rows)
        self._choose(self.limits.max_logit_rows, Needs(*[True] * len(Needs._fields)), has_drafts)

    def _run_model(self, num_rows: int, features: _Features) -> None:
        state, prompts = self._state, self._prompts
        rows, embeddings = state.rows.first(num_rows), prompts.embeddings[:num_rows]
        self._kernels.gather(state.slots, state.entries, prompts.positions, rows, state.draws)
        adapters = self._adapters.tensors if features.adapters else None
        batch = Batch(
            rows,
            state.entries,
            self._layer_caches,
            features.chunks,
            features.drafts,
            embeddings,
            adapters,
            not features.only_trees,
        )
        self._kernels.scatter_rows(self._model(batch), rows.logit_row, self._states)

    def _project(self, num_logits: int) -> None:
        self._model.logits(self._states[:num_logits], self._sampler.logits[:num_logits])

    def _choose(self, num_logits: int, needs: Needs, has_drafts: bool) -> None:
        self._sampler.draw(num_logits, needs)
        self._sampler.commit(num_logits, needs, has_drafts)
