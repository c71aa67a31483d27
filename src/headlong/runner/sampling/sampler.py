"""Sampling and draft verification: each logit row samples as plain decoding would, and a commit keeps one path."""

from typing import NamedTuple, Self

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from headlong.kernels.data import Scores
from headlong.kernels.interface import Kernels
from headlong.runner.kv_cache import PagedCache
from headlong.runner.sampling.rejection import resample
from headlong.runner.sampling.results import Results
from headlong.runner.sampling.tables import SamplingTables
from headlong.runner.state import DeviceState, StepShape
from headlong.runner.transfers import download, upload
from headlong.types.limits import Limits
from headlong.types.sampling import Sampling
from headlong.types.steps import Entry, Guidance, Node, PendingStep, StepPlan


class Needs(NamedTuple):
    """The optional sampling ops that a step runs. Each op skips the rows that do not need it."""

    rules: bool = False
    filters: bool = False
    logprobs: bool = False
    candidates: bool = False
    exposure: bool = False
    added_columns: int = 0  # of the logits, for adapters' tokens beyond the model's vocabulary

    @classmethod
    def of(cls, sampling: Sampling) -> Self:
        logprobs = sampling.logprobs is not None or sampling.prompt_logprobs is not None
        exposure = sampling.rules is not None and sampling.rules.exposed
        return cls(sampling.rules is not None, sampling.filtered, logprobs, sampling.num_candidates > 0, exposure)


class Sampler:
    """Adapters may add tokens, so the logits' width varies by step. A row is -inf beyond its own vocabulary."""

    def __init__(
        self, kernels: Kernels, state: DeviceState, cache: PagedCache, limits: Limits, logits: Tensor, vocab_size: int
    ) -> None:
        """`logits` may be wider than the model's `vocab_size`."""
        self.logits, (rows, capacity) = logits, logits.shape
        self._vocab_size = self._width = vocab_size
        self._scores = Scores(
            values=kernels.allocate(rows, capacity, torch.float32),
            mask=kernels.allocate(rows, -(-capacity // 32), torch.int32),
            top_p=torch.zeros(rows, dtype=torch.float32, device=kernels.device),
            band=torch.zeros(rows, 3, dtype=torch.float32, device=kernels.device),
        )
        self._kernels = kernels
        self._state = state
        self._cache = cache
        self._tables = SamplingTables(limits.max_num_seqs, capacity, kernels.device)
        self._results = Results(self.logits)
        self.tokens, self.accepted = self._results.samples.token, self._results.samples.accepted
        self.settings = self._tables.settings
        self._sampling = [Sampling()] * limits.max_num_seqs
        self._needs = [Needs()] * limits.max_num_seqs
        self._entries: list[Entry] = []  # of the last step
        self._num_masks = rows  # every later row of the masks allows all tokens

    def apply(self, plan: StepPlan, shape: StepShape, added_columns: int) -> Needs:
        """Admits new sequences and returns the ops that the step needs. Call it after launching the forward pass."""
        self._entries, self._width = plan.entries, self._vocab_size + added_columns
        if plan.admissions:
            self._tables.admit(plan.admissions)
        for admission in plan.admissions:
            vocab_size = admission.sampling.vocab_size or self._vocab_size
            self._sampling[admission.slot] = replace(admission.sampling, vocab_size=vocab_size)
            self._needs[admission.slot] = Needs.of(admission.sampling)
        kinds, is_budgeted = set(), False
        for index, entry in enumerate(plan.entries):
            if entry.scored and self._sampling[entry.slot].returns_prompt_logits:
                first = shape.first_scored[index]
                self._results.keep_prompt_logits(range(first, first + entry.count), self._vocab_size_of(index))
            if entry.scored or entry.samples:
                kinds.add(self._needs[entry.slot])
            if (rules := self._sampling[entry.slot].rules) and rules.budgeted:
                is_budgeted = True
        if is_budgeted and self._num_masks:  # its rows get no mask in most steps, and must not find an old one
            upload(self._scores.mask[: self._num_masks], self._open_masks(self._num_masks))
            self._num_masks = 0
        needs = kinds.pop() if len(kinds) == 1 else Needs(*map(any, zip(*kinds, strict=True)))
        return needs._replace(added_columns=added_columns) if added_columns else needs

    def read_logits(self, nodes: list[Node], shape: StepShape) -> list[bytes]:
        copies = [download(self.logits[_row(node, shape), : self._vocab_size_of(node[0])]) for node in nodes]
        return [wait().tobytes() for wait in copies]

    def apply_guidance(self, guidance: Guidance, shape: StepShape) -> None:
        for node, logits in guidance.logits.items():
            values = np.full(self._width, -np.inf, np.float32)
            values[: len(logits) // values.itemsize] = np.frombuffer(logits, np.float32)
            upload(self._scores.values[_row(node, shape), : self._width], values)
        if guidance.masks:  # one copy, since a whole batch may have grammars
            masks = {_row(node, shape): mask for node, mask in guidance.masks.items()}
            first, end, words = min(masks), max(masks) + 1, self._scores.mask.shape[1]
            block = self._open_masks(end - first)
            for row, mask in masks.items():
                own = np.frombuffer(mask, np.int32, min(words, len(mask) // block.itemsize))
                block[row - first, : len(own)], block[row - first, len(own) :] = own, 0
            upload(self._scores.mask[first:end], block)
            self._num_masks = max(self._num_masks, end)

    def draw(self, num_rows: int, needs: Needs) -> None:
        kernels, state = self._kernels, self._state
        logits, scores = self._views(num_rows, self._vocab_size + needs.added_columns)
        draws, settings, rules = state.draws, self._tables.settings, self._tables.rules
        if needs.rules:
            rules = rules._replace(bias=rules.bias[:, : logits.shape[1]])
            kernels.apply_rules(logits, state.slots, draws, settings, rules, scores)
        if needs.filters:
            kernels.find_bands(logits, draws, settings, scores)
        if needs.exposure:
            kernels.expose_scores(logits, draws, settings, scores)
        kernels.sample(logits, draws, settings, scores, self._results.samples)

    def resample(self, entries: list[Entry], shape: StepShape) -> None:
        """Resamples the rows of callers' drafts that ask for rejection sampling."""
        for entry, root in zip(entries, shape.first_logits, strict=True):
            if entry.draft and entry.draft.rejection:
                sampling = self._sampling[entry.slot]
                resample(entry.draft, root, sampling, *self._views(None, sampling.vocab_size), self._results.samples)

    def read_draws(self, nodes: list[Node], shape: StepShape) -> list[int | None]:
        tokens, logprobs = (download(tensor)() for tensor in self._results.samples[:2])
        return [int(tokens[row]) if logprobs[row] < np.inf else None for row in (_row(node, shape) for node in nodes)]

    def commit(self, num_rows: int, needs: Needs, has_drafts: bool) -> None:
        """Appends the step's tokens to the slots, where the next step finds them."""
        kernels, state, results = self._kernels, self._state, self._results
        logits, scores = self._views(num_rows, self._vocab_size + needs.added_columns)
        draws, settings = state.draws, self._tables.settings
        if needs.logprobs:
            kernels.top_logprobs(logits, draws, settings, results.samples, results.top)
        if needs.candidates:
            kernels.list_candidates(logits, draws, settings, scores, results.samples, results.candidates)
        kernels.commit(state.slots, state.entries, results.samples, state.moves)
        if has_drafts:
            self._cache.compact()

    def fetch(self, entries: list[Entry], shape: StepShape, needs: Needs) -> PendingStep:
        samplings = [self._sampling[entry.slot] for entry in entries]  # read now, as a later step may reuse the slots
        return self._results.fetch(entries, samplings, shape, logprobs=needs.logprobs, candidates=needs.candidates)

    def _open_masks(self, num_rows: int) -> NDArray[np.int32]:
        return np.full((num_rows, self._scores.mask.shape[1]), -1, np.int32)

    def _vocab_size_of(self, entry: int) -> int | None:
        return self._sampling[self._entries[entry].slot].vocab_size

    def _views(self, num_rows: int | None, width: int | None) -> tuple[Tensor, Scores]:
        logits, scores = self.logits[:num_rows, :width], self._scores
        words = -(-logits.shape[1] // 32)
        return logits, scores._replace(values=scores.values[:, :width], mask=scores.mask[:, :words])


def _row(node: Node, shape: StepShape) -> int:
    entry, index = node
    return shape.first_logits[entry] + 1 + index
