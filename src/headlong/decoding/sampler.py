"""Sampling, which is also verifying: every logit row draws as plain decoding would, and a commit keeps one path."""

from collections.abc import Callable

from torch import Tensor

from headlong.execution.arena import Arena, floats, ints
from headlong.execution.state import DeviceState, StepShape
from headlong.kernels.data import KVCache, Samples, TopLogprobs
from headlong.kernels.interface import Kernels
from headlong.types.requests import MAX_LOGPROBS
from headlong.types.steps import Entry, StepResult, Token


class Sampler:
    def __init__(self, kernels: Kernels, state: DeviceState, cache: KVCache) -> None:
        self._kernels = kernels
        self._state = state
        self._cache = cache
        rows = state.max_logits
        # Two arenas, so that a step without log-probs fetches none.
        self._sample_arena = Arena(kernels.device, Samples(ints(rows), floats(rows), floats(rows), ints(rows)))
        self._top_arena = Arena(
            kernels.device, TopLogprobs(ints(rows), ints(rows, MAX_LOGPROBS), floats(rows, MAX_LOGPROBS))
        )
        self._samples: Samples = self._sample_arena.groups[0]
        self._top: TopLogprobs = self._top_arena.groups[0]

    def __call__(self, logits: Tensor, *, filtered: bool, wants_logprobs: bool, has_drafts: bool) -> None:
        """Appends the step's tokens to the slots, where the next step finds them."""
        kernels, state = self._kernels, self._state
        kernels.sample(logits, state.draws, state.settings, self._samples, filtered=filtered)
        if wants_logprobs:
            kernels.top_logprobs(logits, state.draws, state.settings, self._samples, self._top)
        kernels.commit(state.slots, state.entries, self._samples, state.moves)
        if has_drafts:
            kernels.move_cells(self._cache, state.moves, state.entries.size)

    def fetch(self, entries: list[Entry], shape: StepShape) -> Callable[[], StepResult]:
        """Starts copying the last call's tokens to the host. Calling the result waits for them."""
        rows = shape.num_logits
        fetch_samples = self._sample_arena.fetch()
        fetch_top = self._top_arena.fetch() if shape.wants_logprobs else None
        # Taken now: a later step may give these slots to others.
        wanted = [self._state.sampling[entry.slot].logprobs for entry in entries]

        def read() -> StepResult:
            snapshot = fetch_samples()
            ids, logprobs, _, accepted = (snapshot.read(tensor, rows) for tensor in self._samples)
            if fetch_top:
                snapshot = fetch_top()
                ranks, top_ids, top_logprobs = (snapshot.read(tensor, rows) for tensor in self._top)

            def token(row: int, count: int | None) -> Token:
                if count is None:
                    return Token(ids[row], logprobs[row])
                top = tuple(zip(top_ids[row][:count], top_logprobs[row][:count], strict=True))
                return Token(ids[row], logprobs[row], ranks[row], top)

            tokens, start = [], 0
            for entry, count in zip(entries, wanted, strict=True):
                end = start + 1 + entry.num_drafts if entry.samples else start
                tokens.append([token(row, count) for row in range(start, end) if accepted[row]])  # parents come first
                start = end
            return StepResult(tokens)

        return read
