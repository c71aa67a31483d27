"""What crosses between the scheduler and a runner. These carry changes, not histories."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from msgspec import Struct


class Limits(Struct, frozen=True, kw_only=True):
    """The sizes that a runner was built for, and that every plan must respect."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_pages: int
    page_size: int
    max_draft_nodes: int = 0
    max_steps_in_flight: int = 1


class Sampling(Struct, frozen=True, kw_only=True):
    """The settings that the device needs to choose a sequence's tokens."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0
    logprobs: int | None = None


class Draft(Struct, frozen=True):
    """A tree of guesses that hangs from a sequence's last known token."""

    tokens: list[int]
    parents: list[int]  # the index of an earlier node, or -1 for the root; so any prefix is a tree too


class Admission(Struct, frozen=True):
    """Gives a slot to a sequence, new or resuming."""

    slot: int
    tokens: list[int]
    prompt_length: int
    sampling: Sampling


class PageWrite(Struct, frozen=True):
    """Sets a slot's page table from index `start` on."""

    slot: int
    start: int
    pages: list[int]


class Entry(Struct, frozen=True, gc=False):
    """One sequence's rows in a step: `count` known tokens, then the nodes of its draft.

    The known tokens start `backlog` before the end of the slot's tokens. Counting from the end is what lets a step be
    planned before the last is read: the host may not know a sequence's length, but after any commit its backlog is 1.
    """

    slot: int
    backlog: int
    count: int
    draft: Draft | None = None

    @property
    def samples(self) -> bool:
        return self.count == self.backlog

    @property
    def num_drafts(self) -> int:
        return len(self.draft.tokens) if self.draft else 0


class StepPlan(Struct, frozen=True, kw_only=True):
    """A runner applies these fields in order."""

    admissions: list[Admission] = []
    page_writes: list[PageWrite] = []
    page_copies: list[tuple[int, int]] = []  # (source, target)
    entries: list[Entry] = []


class Token(Struct, frozen=True, array_like=True, gc=False):
    id: int
    logprob: float  # NaN if the logits held a NaN or no finite maximum
    rank: int = 0  # `rank` and `top` are set only when the request asked for log-probs
    top: tuple[tuple[int, float], ...] = ()


class StepResult(Struct, frozen=True):
    tokens: list[list[Token]]  # what each entry appended: nothing for a chunk that does not end its prompt


PendingStep: TypeAlias = Callable[[], StepResult]
"""Calling it waits for the device."""


class StepRunner(Protocol):
    limits: Limits

    def launch(self, plan: StepPlan) -> PendingStep:
        """Starts a step. Steps run in the order of their launch, and are read in that order."""
