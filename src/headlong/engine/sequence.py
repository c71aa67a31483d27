"""One sequence's progress, as the host knows it."""

import math
from typing import Protocol

from headlong.types.messages import Job
from headlong.types.outputs import FinishReason
from headlong.types.steps import Draft, Token


class StopMatcher(Protocol):
    """Watches generated tokens for stop strings."""

    matched: str | None

    def push(self, token_id: int, /) -> object: ...


class Sequence:
    """Computed tokens catching up with known tokens.

    `tokens` and `num_computed` reflect the steps that have been read. `backlog` and `unconfirmed` reflect all that
    have been launched. With no step in flight, `unconfirmed == 0` and `backlog == len(tokens) - num_computed`.
    """

    def __init__(self, job: Job, stop_matcher: StopMatcher | None = None) -> None:
        self.job = job
        self.rank = (-job.priority, job.id)  # lowest goes first
        self.tokens = list(job.prompt)
        self.max_length = len(job.prompt) + job.max_tokens
        self.num_computed = 0
        self.backlog = len(job.prompt)
        self.unconfirmed = 0  # the most tokens that the steps in flight can append
        self.steps_in_flight = 0
        self.draft: Draft | None = None  # hangs from tokens[-1]

        self.slot: int | None = None
        self.pages: list[int] = []
        self.num_pages_sent = 0  # how many of them the runner knows
        self.page_keys: list[bytes] = []
        self.num_published = 0

        self.num_cached_tokens = 0
        self.first_scheduled_time: float | None = None
        self.first_token_time: float | None = None
        self.unsent: list[Token] = []  # emptied by each update, so that nothing is streamed twice
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.error: str | None = None
        self._stop_matcher = stop_matcher

    @property
    def room(self) -> int:
        """Tokens left to generate if the steps in flight accept all they can."""
        return self.max_length - len(self.tokens) - self.unconfirmed

    def append(self, token: Token) -> None:
        """Takes a generated token, and ends the sequence if the token does."""
        if math.isnan(token.logprob):
            self.finish_reason, self.error = "error", "the model produced NaN or infinite logits"
            return
        self.tokens.append(token.id)
        self.unsent.append(token)
        if token.id in self.job.stop_token_ids:
            self.finish_reason, self.stop_reason = "stop", token.id
        elif token.id in self.job.eos_ids:
            self.finish_reason = "stop"
        elif (matched := self._match_stop_string(token.id)) is not None:
            self.finish_reason, self.stop_reason = "stop", matched
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"

    def _match_stop_string(self, token_id: int) -> str | None:
        if self._stop_matcher is None:
            return None
        self._stop_matcher.push(token_id)
        return self._stop_matcher.matched
