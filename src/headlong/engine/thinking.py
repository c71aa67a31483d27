"""Thinking budgets: once a thought has used its tokens, masks force those that end it."""

import copy
import math
from typing import Protocol, Self

from headlong.types.messages import ThoughtLimit
from headlong.types.steps import Draft


class ThoughtWatcher(Protocol):
    """Finds the thought in an output's tokens."""

    is_open: bool  # the next token is part of the thought
    is_over: bool  # no later token can be

    def push(self, token_id: int, /) -> None: ...

    def copy(self) -> Self: ...


class ThinkingBudget:
    """Its state follows from the output's tokens alone, so no draft, preemption or fork changes what it forces."""

    def __init__(self, limit: ThoughtLimit, watcher: ThoughtWatcher) -> None:
        self._ending = limit.ending
        self._watcher = watcher
        self._tokens_left = limit.max_tokens
        self._num_forced = 0  # of the ending's tokens

    @property
    def num_free(self) -> float:
        """At least this many of the next tokens are not forced."""
        return math.inf if self._watcher.is_over else self._tokens_left

    def push(self, token_id: int) -> None:
        if self._watcher.is_over:
            return
        if self._forced is not None:
            self._num_forced = (self._num_forced + 1) % len(self._ending) if token_id == self._forced else 0
        elif self._watcher.is_open:
            self._tokens_left -= 1
        self._watcher.push(token_id)

    def restrict(self, masks: dict[int, bytes], draft: Draft | None) -> None:
        """Narrows the masks of the nodes whose next token is forced. `masks` is a grammar's, if there is one.

        A grammar may not allow the ending yet, as in the middle of a character. The thought then goes on until it does.
        """
        if self.num_free > (draft.size if draft else 0):
            return
        states = {-1: self}
        for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True) if draft else ()):
            states[node] = states[parent].copy()
            states[node].push(token)
        for node, state in states.items():
            if (forced := state._forced) is not None and (
                node not in masks or masks[node][forced // 8] >> forced % 8 & 1
            ):
                masks[node] = (1 << forced).to_bytes(4 * (forced // 32 + 1), "little")

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._watcher = self._watcher.copy()
        return twin

    @property
    def _forced(self) -> int | None:
        return self._ending[self._num_forced] if self._watcher.is_open and not self._tokens_left else None
