"""What the governor asks of a source of drafts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from headlong.engine.sequence import Sequence


@dataclass
class Proposal:
    """A tree that hangs from a sequence's last token. Parents come before their children."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # -1 for the root
    chances: list[float] = field(default_factory=list)  # the drafter's own guess that a node is right if its parent is
    num_probes: int = 0  # the first nodes are run all together or not at all, for the sake of what they sample
    bonus: float = 0.0  # tokens that running the probes is expected to gain in later steps

    def add(self, token: int, parent: int, chance: float) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.chances.append(chance)
        return len(self.tokens) - 1


class DraftQuery(NamedTuple):
    """A sequence that could take a draft."""

    sequence: Sequence
    max_nodes: int
    acceptance: Callable[[float], float]  # how often this drafter's nodes of a given chance have in fact been right
    rival: float  # the odds of the best first token that cheaper drafters have proposed
    samples: list[int] | None  # if the last proposal's probes ran: what the root sampled, and then each of them


class DraftBudget(NamedTuple):
    """What drafts are worth in the coming step."""

    min_acceptance: float  # a node that is less likely to be accepted cannot pay for its row
    token_seconds: float  # the time that one more token saves; infinite if the caller wants drafts at any price


class Drafter(ABC):
    @abstractmethod
    def propose(self, queries: list[DraftQuery], draft_budget: DraftBudget) -> list[Proposal | None]: ...

    def forecast(self, queries: list[DraftQuery], draft_budget: DraftBudget) -> list[Proposal | None]:
        """What it could propose, to judge whether waiting for a step would pay. Nothing of it will be run."""
        return self.propose(queries, draft_budget)

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """The sequence, which it may never have seen, has left its slot."""
