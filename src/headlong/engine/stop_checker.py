"""Decides, token by token, when an output ends: EOS, stop tokens, stop strings, a finished grammar or `max_tokens`."""

import copy
from collections import defaultdict
from typing import NamedTuple, Protocol, Self

from headlong.engine.thinking import ThinkingBudget
from headlong.types.messages import EngineRequest, RequestFailure
from headlong.types.outputs import FinishReason, StopReason
from headlong.types.steps import Draft


class StopMatcher(Protocol):
    """Watches generated tokens for stop strings."""

    matched: str | None
    content_start: int  # the index in the output of the first token after the latest thought or tool call, or 0

    def push(self, token_id: int, /) -> object: ...

    def copy(self) -> Self: ...


class Grammar(Protocol):
    """Follows an output through its grammar. `masks` may be called from another thread."""

    @property
    def satisfied(self) -> bool:
        """The output may end here."""

    @property
    def exhausted(self) -> bool:
        """The output must end here."""

    @property
    def problem(self) -> str | None:
        """How a finished value breaks its schema, once `masks` has found that it does."""

    def push(self, token_id: int, /) -> None: ...

    def survives(self, stop: str | None, /) -> bool:
        """Whether it is satisfied, and cutting off this stop string (None: a stop token) leaves its JSON whole."""

    def masks(self, draft: Draft | None, /) -> dict[int, bytes]:
        """A bit for each token that may come next: at the root (-1), and after each node that the grammar can reach.

        Raises ValueError if the grammar has outgrown its limits.
        """

    def copy(self) -> Self: ...


class Ending(NamedTuple):
    reason: FinishReason
    stop_reason: StopReason = None
    truncated: bool = False  # interrupted, or short of satisfying its grammar; such outputs rank last


class StopChecker:
    def __init__(self, request: EngineRequest, matcher: StopMatcher | None = None) -> None:
        self.grammar: Grammar | None = None  # set before the first token
        self.budget: ThinkingBudget | None = None  # likewise
        self._matcher = matcher
        self._request = request
        self._words_by_last: defaultdict[int, list[list[int]]] = defaultdict(list)
        for word in request.stops.words:
            self._words_by_last[word[-1]].append(word)

    def copy(self) -> Self:
        if self._matcher is None and self.grammar is None and self.budget is None:
            return self  # it has no state
        twin = copy.copy(self)
        twin._matcher = self._matcher and self._matcher.copy()
        twin.grammar = self.grammar and self.grammar.copy()
        twin.budget = self.budget and self.budget.copy()
        return twin

    def check(self, history: list[int], token: int) -> Ending | None:
        """Checks the token that follows `history` (the prompt and the output so far). Returns None to go on."""
        request, stops, grammar = self._request, self._request.stops, self.grammar
        count, rules = len(history) + 1 - len(request.prompt), request.sampling.rules
        if token in stops.token_ids or token in stops.eos_ids:
            if rules and count == request.max_tokens and count - 1 in rules.forced:
                return Ending("length")
            whole = not grammar or grammar.satisfied
            if grammar and not whole:  # then it is ordinary text that the grammar allowed
                grammar.push(token)
                whole = grammar.survives(None)
            return _stopped(token if token in stops.token_ids else None, whole=whole)
        if grammar:
            grammar.push(token)
        if self.budget:
            self.budget.push(token)
        if self._matcher:
            self._matcher.push(token)
            if (matched := self._matcher.matched) is not None:
                return _stopped(matched, whole=not grammar or grammar.survives(matched))
        if token in self._words_by_last and count > stops.min_tokens:
            start = self._matcher.content_start if self._matcher else 0
            longest = count - start if start else len(history) + 1
            for word in self._words_by_last[token]:
                if len(word) <= longest and history[len(history) + 1 - len(word) :] == word[:-1]:
                    return _stopped(word, whole=not grammar or grammar.satisfied)
        # A finished grammar allows only EOS. Stop here if EOS cannot be sampled next.
        if grammar and grammar.exhausted and not (stops.eos_ids and stops.min_tokens <= count < request.max_tokens):
            return Ending("stop")
        return Ending("length", truncated=grammar is not None) if count == request.max_tokens else None

    def masks(self, draft: Draft | None) -> dict[int, bytes]:
        """As `Grammar.masks`, under the thinking budget too. Without a grammar, a node that has none is free."""
        masks = self.grammar.masks(draft) if self.grammar else {}
        if self.budget:
            self.budget.restrict(masks, draft)
        return masks

    def check_dead_end(self) -> Ending | None:
        """Called when no token is allowed. That is a normal stop if the grammar is satisfied but has no EOS to use."""
        return Ending("stop") if self.grammar is not None and self.grammar.satisfied else None

    @property
    def schema_error(self) -> RequestFailure | None:
        """Set if the dead end is a value that breaks its schema."""
        problem = self.grammar and self.grammar.problem
        return RequestFailure("request", problem) if problem else None


def _stopped(stop_reason: StopReason, *, whole: bool) -> Ending:
    """Clients take "length" to mean that a structure is unfinished, and "stop" that they can parse it."""
    return Ending("stop" if whole else "length", stop_reason, truncated=not whole)
