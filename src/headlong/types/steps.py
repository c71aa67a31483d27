"""What crosses between the scheduler and a runner. These carry changes, not histories. Arrays are float32 bytes."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from msgspec import Struct

from headlong.types.adapters import Adapter
from headlong.types.sampling import Sampling


class Limits(Struct, frozen=True, kw_only=True):
    """The sizes that a runner was built for, and that every plan must respect."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logit_rows: int  # of a step's rows, how many may need logits; enough for every sequence to sample
    num_pages: int
    page_size: int
    max_draft_nodes: int = 0
    max_steps_in_flight: int = 1
    max_loras: int = 1
    max_lora_rank: int = 16


class Draft(Struct, frozen=True):
    """A tree of guesses that hangs from a sequence's last known token."""

    tokens: list[int]
    parents: list[int]  # the index of an earlier node, or -1 for the root; so any prefix is a tree too


class PromptInputs(Struct, frozen=True, kw_only=True):
    """What the model is given for a prompt besides its ids."""

    embeddings: bytes | None = None  # [rows, hidden]; the id vocab_size + i stands for row i
    positions: list[int] | None = None


class Admission(Struct, frozen=True, kw_only=True):
    """Gives a slot to a sequence, new or resuming."""

    slot: int
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    choice: int = 0  # which of its request's samples this is
    adapter: int = -1  # a place in the device's cache of adapters
    inputs: PromptInputs | None = None


class TokenWrite(Struct, frozen=True):
    """Replaces a slot's tokens from index `start` on."""

    slot: int
    start: int
    tokens: list[int]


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
    scored: bool = False  # every known token gets logits, not only the sequence's last

    @property
    def samples(self) -> bool:
        return self.count == self.backlog

    @property
    def num_drafts(self) -> int:
        return len(self.draft.tokens) if self.draft else 0


class StepPlan(Struct, frozen=True, kw_only=True):
    """A runner applies these fields in order."""

    adapter_loads: list[tuple[int, Adapter]] = []  # (place, adapter)
    admissions: list[Admission] = []
    token_writes: list[TokenWrite] = []
    page_writes: list[PageWrite] = []
    page_copies: list[tuple[int, int]] = []  # (source, target)
    entries: list[Entry] = []


class Guidance(Struct, frozen=True):
    """What the host adds to a step between its forward pass and its sampling, by entry."""

    masks: dict[int, bytes] = {}  # a bit for each token, set if it is allowed
    logits: dict[int, bytes] = {}


class Token(Struct, frozen=True, array_like=True, gc=False):
    id: int
    logprob: float  # NaN if the logits held a NaN or no finite maximum; +inf if the rules left no token
    rank: int = 0  # `rank` and `top` are set only when the request asked for log-probs
    top: tuple[tuple[int, float], ...] = ()
    logits: bytes | None = None
    score: float = 0.0  # of a beam's candidate: its log-prob after the rules


class StepResult(Struct, frozen=True):
    # What each entry appended, which is nothing for a chunk that does not end its prompt; or a beam's candidates.
    tokens: list[list[Token]]
    # By scored entry: for each known token, the one that follows it.
    scores: dict[int, list[Token]] = {}


PendingStep: TypeAlias = Callable[[], StepResult]
"""Calling it waits for the device."""


class StepRunner(Protocol):
    """Each step is a call of `forward` and then of `sample`. Steps run in that order, and are read in that order."""

    limits: Limits

    def forward(self, plan: StepPlan) -> None:
        """Starts the model."""

    def read_logits(self, entries: list[int]) -> list[bytes]:
        """Waits for the logits from which these entries are about to sample."""

    def sample(self, guidance: Guidance | None = None) -> PendingStep:
        """Starts choosing the tokens."""
