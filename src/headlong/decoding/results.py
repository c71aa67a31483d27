"""What the sampler leaves on the device, and its way back to the host as a `StepResult`."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from headlong.execution.arena import Arena, floats, ints
from headlong.execution.state import StepShape
from headlong.execution.transfers import download
from headlong.kernels.data import Candidates, Samples, TopLogprobs
from headlong.types.sampling import MAX_CANDIDATES, MAX_LOGPROBS, Sampling
from headlong.types.steps import Entry, PendingStep, StepResult, Token

_Copies: TypeAlias = dict[int, Callable[[], NDArray[Any]]]  # by row


class Results:
    def __init__(self, logits: Tensor) -> None:
        rows, self._logits = len(logits), logits
        listed, scored = ints(rows, MAX_CANDIDATES), floats(rows, MAX_CANDIDATES)
        self._prompt_logits: _Copies = {}
        # An arena each, so that a step fetches only what it has filled.
        self._arenas = [
            Arena(logits.device, Samples(ints(rows), floats(rows), floats(rows), ints(rows))),
            Arena(logits.device, TopLogprobs(ints(rows), ints(rows, MAX_LOGPROBS), floats(rows, MAX_LOGPROBS))),
            Arena(logits.device, Candidates(listed, scored, scored, listed)),
        ]
        self.samples: Samples = self._arenas[0].groups[0]
        self.top: TopLogprobs = self._arenas[1].groups[0]
        self.candidates: Candidates = self._arenas[2].groups[0]

    def keep_prompt_logits(self, rows: range) -> None:
        """Starts their copies before the sampling, which may overwrite the last."""
        self._prompt_logits |= {row: download(self._logits[row]) for row in rows}

    def fetch(
        self, entries: list[Entry], wanted: list[Sampling], shape: StepShape, *, logprobs: bool, candidates: bool
    ) -> PendingStep:
        """Starts the copies. Calling the result waits for them."""
        used = (True, logprobs, candidates)
        copies = [arena.fetch() if fetched else None for arena, fetched in zip(self._arenas, used, strict=True)]
        plan = list(zip(entries, wanted, shape.first_logits, shape.first_scored, strict=True))
        raw_rows: list[int] = []
        for entry, sampling, root, _ in plan:
            if sampling.returns_logits and root >= 0:
                raw_rows += range(root, root + 1 + entry.num_drafts)
        logits, prompt_logits = {row: download(self._logits[row]) for row in raw_rows}, self._prompt_logits
        self._prompt_logits = {}

        def read() -> StepResult:
            groups = [[values[: shape.num_logits] for values in wait()] if wait else [] for wait in copies]
            reader = _Reader(groups[0], groups[1], groups[2], logits, prompt_logits)
            tokens = [reader.outcome(root, entry, sampling) if root >= 0 else [] for entry, sampling, root, _ in plan]
            scores = {
                index: reader.scores(range(first, first + entry.count), sampling)
                for index, (entry, sampling, _, first) in enumerate(plan)
                if first >= 0
            }
            samples = {
                index: reader.ids[root : root + 1 + entry.num_drafts]
                for index, (entry, _, root, _) in enumerate(plan if shape.has_drafts else ())
                if entry.draft and entry.draft.probed
            }
            return StepResult(tokens, scores, samples)

        return read


class _Reader:
    """One step's logit rows, on the host. Its lists of arrays follow `Samples`, `TopLogprobs` and `Candidates`."""

    def __init__(
        self,
        samples: list[NDArray[Any]],
        top: list[NDArray[Any]],
        candidates: list[NDArray[Any]],
        logits: _Copies,
        prompt_logits: _Copies,
    ) -> None:
        self.ids, self._logprobs, _, self._accepted = (values.tolist() for values in samples)
        self._top = [values.tolist() for values in top]
        self._candidates = candidates
        self._logits = logits
        self._prompt_logits = prompt_logits

    def outcome(self, root: int, entry: Entry, sampling: Sampling) -> list[Token]:
        token = self._token(root, sampling.logprobs, self._logits)
        if sampling.num_candidates and not math.isnan(token.logprob):
            listed = (values[root, : sampling.num_candidates].tolist() for values in self._candidates)
            return [
                replace(token, id=id, score=score, logprob=logprob, rank=rank if token.rank else 0)
                for id, score, logprob, rank in zip(*listed, strict=True)
                if score > -math.inf
            ]
        if not entry.num_drafts:
            return [token]
        path = (row for row in range(root + 1, root + 1 + entry.num_drafts) if self._accepted[row])  # parents first
        *guessed, last = token, *(self._token(row, sampling.logprobs, self._logits) for row in path)
        return [*(replace(token, drafted=True) for token in guessed), last]

    def scores(self, rows: range, sampling: Sampling) -> list[Token]:
        return [self._token(row, sampling.prompt_logprobs, self._prompt_logits) for row in rows]

    def _token(self, row: int, num_top: int | None, copies: _Copies) -> Token:
        logits = copies[row]().tobytes() if row in copies else None
        if num_top is None:
            return Token(self.ids[row], self._logprobs[row], logits=logits)
        ranks, ids, logprobs = self._top
        top = tuple(zip(ids[row][:num_top], logprobs[row][:num_top], strict=True))
        return Token(self.ids[row], self._logprobs[row], ranks[row], top, logits)
