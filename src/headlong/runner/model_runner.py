"""The model runner of the shard that samples. With one rank and no NUMA shards, it runs the whole step."""

import torch
from msgspec.structs import replace

from headlong.models.base import Model
from headlong.models.learned.base import DraftHead
from headlong.parallel.collectives import PipelineLink
from headlong.runner.drafting import Drafting
from headlong.runner.pooling import PoolingStage
from headlong.runner.replay import Replayer
from headlong.runner.sampling.sampler import Needs, Sampler
from headlong.runner.stage import COMMON_DRAFT_ROWS, Stage
from headlong.runner.transfers import download
from headlong.types.limits import Limits
from headlong.types.steps import DraftExpansion, DraftTree, Entry, Guidance, Node, PendingStep, StepPlan, StepResult

_COMMON_NEEDS = (Needs(), Needs(filters=True), Needs(filters=True, logprobs=True))
_ALL_NEEDS = Needs(rules=True, filters=True, logprobs=True, candidates=True, exposure=True)


class ModelRunner(Stage):
    """Only reading results and capturing a CUDA graph wait for a GPU, so a step can start before the last is read."""

    _step: tuple[list[Entry], Needs]  # of the step between its `forward` and its `sample`

    def __init__(
        self,
        model: Model,
        replayer: Replayer,
        limits: Limits,
        cache_dtype: torch.dtype,
        link: PipelineLink | None = None,
        drafter: DraftHead | None = None,
    ) -> None:
        super().__init__(model, replayer, limits, cache_dtype, link)
        self._sampler = Sampler(model.kernels, self._state, self.cache, limits, self._logits, model.config.vocab_size)
        self._drafting: Drafting | None = None
        if drafter and self.aux_states is not None:
            self._drafting = Drafting(
                drafter, replayer, self._state, limits, self.aux_states, self._sampler, self.cache, cache_dtype
            )
            self._pools += [self._drafting.cache] if drafter.caches else []

    def forward(self, plan: StepPlan) -> None:
        super().forward(plan)
        self._step = plan.entries, self._sampler.apply(plan, self._shape, self._added_columns)

    def read_logits(self, nodes: list[Node]) -> list[bytes]:
        return self._sampler.read_logits(nodes, self._shape)

    def peek(self, guidance: Guidance, nodes: list[Node]) -> list[int | None]:
        (entries, needs), shape = self._step, self._shape
        self._sampler.apply_guidance(guidance, shape)
        self._sampler.draw(shape.num_logits, needs._replace(exposure=False))  # exposure would overwrite the logits
        self._sampler.resample(entries, shape)
        return self._sampler.read_draws(nodes, shape)

    def expand_drafts(self, expansion: DraftExpansion) -> list[DraftTree]:
        assert self._drafting is not None
        self._drafting.expand_drafts(expansion)
        return self._drafting.fetch(expansion)()

    def sample(self, guidance: Guidance | None = None) -> PendingStep:
        (entries, needs), shape, sampler = self._step, self._shape, self._sampler
        if guidance:
            sampler.apply_guidance(guidance, shape)
        if shape.has_drafts and any(entry.draft and entry.draft.rejection for entry in entries):
            sampler.draw(shape.num_logits, needs)
            sampler.resample(entries, shape)
            sampler.commit(shape.num_logits, needs, True)
        elif shape.num_logits:
            self._replayer.run(self._sample, shape.num_logits, self.limits.max_logit_rows, needs, shape.has_drafts)
        if shape.num_logits and not self.model.tp_group.alone:
            self.model.tp_group.broadcast(sampler.tokens[: shape.num_logits])
        pending, encoded = sampler.fetch(entries, shape, needs), self._encoded
        if self._drafting:
            self._drafting.observe(shape.num_rows, self._hints, has_drafts=shape.has_drafts)
        draws = download(sampler.tokens[: shape.num_logits]) if self._link else None

        def read() -> StepResult:
            return replace(pending(), encoded=encoded() if encoded else {}, draws=draws().tolist() if draws else [])

        return read if encoded or draws else pending

    def warm_up(self, *, adapters: bool = False, drafts: bool = False) -> None:
        super().warm_up(adapters=adapters, drafts=drafts)
        if self._drafting:
            self._drafting.warm_up((rows, features.hints) for rows, features in self._common_steps(False, drafts))
        max_logits = self.limits.max_logit_rows
        for has_drafts, most in ((False, self.limits.max_num_seqs), (True, COMMON_DRAFT_ROWS))[: 1 + drafts]:
            for rows in self._replayer.sizes(most, max_logits):
                for needs in _COMMON_NEEDS:
                    self._replayer.prepare(self._sample, rows, max_logits, needs, has_drafts)

    def run_largest_step(self) -> None:
        super().run_largest_step()
        if self._drafting:
            self._drafting.run_largest()
        self._sample(self.limits.max_logit_rows, _ALL_NEEDS, self.limits.max_draft_nodes > 0)

    def _prepare(self, plan: StepPlan) -> None:
        super()._prepare(plan)
        if self._drafting:
            self._drafting.prepare(plan)

    def _sample(self, num_logits: int, needs: Needs, has_drafts: bool) -> None:
        self._sampler.draw(num_logits, needs)
        self._sampler.commit(num_logits, needs, has_drafts)


def make_stage(
    model: Model,
    replayer: Replayer,
    limits: Limits,
    cache_dtype: torch.dtype,
    link: PipelineLink | None = None,
    drafter: DraftHead | None = None,
) -> Stage:
    if model.config.pooler:
        return PoolingStage(model, replayer, limits, cache_dtype, link)
    if model.is_last and model.tp_group.index == 0:
        return ModelRunner(model, replayer, limits, cache_dtype, link, drafter)
    return Stage(model, replayer, limits, cache_dtype, link)
