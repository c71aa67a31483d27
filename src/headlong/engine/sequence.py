"""The scheduler's state for each sequence, and for the group of sequences that make up a request."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any, ClassVar, NamedTuple, Protocol

from headlong.engine.cache.page_table import PageTable
from headlong.engine.stop_checker import Ending, StopChecker
from headlong.types.messages import Edits, EngineRequest, OutputPart, RequestFailure
from headlong.types.steps import Admission, Draft, Encoding, StepPlan, Token, TokenWrite

NOT_A_NUMBER = RequestFailure("model", "the model produced NaN or infinite logits")
NO_TOKEN_LEFT = RequestFailure("request", "the request's bans, biases and grammar leave no token to choose")


class Masking(NamedTuple):
    """A grammar's masks by node, for a sequence's last token and this draft."""

    task: "Future[dict[Sequence, dict[int, bytes] | RequestFailure]]"
    draft: Draft | None


class Edit(NamedTuple):
    """Where to find a row of logits after the request's processors have run."""

    task: Future[Edits]
    row: int


class Sequence:
    """One sample or beam. Prefill and decoding are alike: its computed tokens catch up with its known tokens.

    `tokens` and `num_computed` reflect the steps that have been read. `backlog` and `unconfirmed` reflect all that
    have been launched. With no step in flight, a running sequence has `unconfirmed == 0` and
    `backlog == len(tokens) - num_computed`. A backlog of 0 means that it waits for its group to choose its next token.
    """

    def __init__(self, group: "Group", index: int, stop_checker: StopChecker) -> None:
        request = group.request
        self.group = group
        self.request = request
        self.index = index
        self.rank = (-group.priority, request.id, index)  # lowest goes first
        self.tenant = request.tenant
        self.stop_checker = stop_checker
        self.tokens = list(request.prompt)
        self.output: list[Token] = []
        self.max_length = len(request.prompt) + max(request.max_tokens, 1)
        self.short_rope = len(request.prompt) <= request.short_length  # RoPE's short-context frequencies apply
        self.finished = False

        self.num_computed = 0
        self.backlog = len(request.prompt)
        self.num_final = self.max_length  # later tokens may be taken back, so their pages are not published
        self.unconfirmed = 0  # the most tokens that the steps in flight can append
        self.steps_in_flight = 0
        self.caller_draft = group.caller_draft  # its root is tokens[-1], and no token is sampled without it
        self.probe_samples: list[int] | None = None  # what each node of its last probed draft sampled
        self.scoring = False  # its prompt rows all need logits
        self.num_forks = 0  # how many more sequences it may fork, for which room is reserved

        # Grammar masks and processed logits, which are kept if they come too late for their step.
        self.masking: Masking | None = None
        self.edits: dict[tuple[int, ...], Edit] = {}  # by the tokens that the processors saw
        self.late_task: Future[Any] | None = None  # the late task, until the sequence has sampled with its result

        self.queued = False
        self.slot: int | None = None
        self.has_sampled = False  # in this slot, so a learned drafter has state for it
        self.turn = 0  # when it got its slot; prompts of one priority are prefilled in this order
        self.tables: list[PageTable] = []
        self.images = request.inputs.images if request.inputs else []
        self.source_length = request.source.length if request.source else 0
        self.num_to_encode = 0  # `source_length`, until the step that encodes it has been launched
        self.capacity: float = 0  # how many tokens every one of `tables` has pages for
        self.page_keys: list[bytes] = []
        self.num_published = 0
        self.chunk_end = 0  # an index at which a prefill chunk must end, for the KV cache manager

        # What the runner will be told with the sequence's next entry.
        self.admitted = False
        self.rewrite_from: int | None = None  # the index from which the slot's tokens are wrong
        self.tables_changed = False

    @property
    def first_unscheduled(self) -> int:
        """The index at which its next prefill chunk begins."""
        return len(self.tokens) - self.backlog

    @property
    def next_chunk(self) -> int:
        """The most tokens that its next step may prefill."""
        first = self.first_unscheduled
        return self.chunk_end - first if first < self.chunk_end else self.backlog

    @property
    def tokens_left(self) -> int:
        """Tokens left to generate without a new prefill, if the steps in flight accept all they can."""
        most = min(self.max_length, self.request.short_length + 1) if self.short_rope else self.max_length
        return most - len(self.tokens) - self.unconfirmed

    @property
    def num_caller_nodes(self) -> int:
        """How many of the caller's draft tokens the output has room for."""
        return max(0, min(len(self.caller_draft.tokens), self.tokens_left - 1)) if self.caller_draft else 0

    @property
    def is_stalled(self) -> bool:
        """It cannot sample until its late mask or logits processor is done."""
        return self.late_task is not None and not self.late_task.done()

    def is_guided(self, num_drafts: int) -> bool:
        """Whether the host must see its tokens before its next step samples, if that has so many draft nodes.

        A thinking budget needs that only near its end, so until then the sequence's steps overlap as any other's.
        """
        if self.group.guided or self.late_task:
            return True
        budget = self.stop_checker.budget
        return budget is not None and budget.num_free <= self.unconfirmed + num_drafts

    def rewind(self) -> None:
        """Schedules its last token to run again, and makes its slot forget what was sampled after it."""
        self.num_computed, self.backlog = len(self.tokens) - 1, 1
        self.admitted, self.tables_changed = False, True  # admitted anew, since that token may be a soft prompt's
        for table in self.tables:
            table.resend()

    def may_wait_for(self, other: "Sequence | None") -> bool:
        """Whether to wait for pages that `other` computes: not if it is stalled, or has a lower priority."""
        return other is not None and not other.is_stalled and other.group.priority >= self.group.priority

    def update_slot(self, plan: StepPlan, page_size: int, adapter: int = -1) -> int:
        """Adds its pending changes to a plan, and returns its slot. Deferred until now, as some may be undone first."""
        request, slot = self.request, self.slot
        assert slot is not None
        if not self.admitted:
            admission = Admission(
                slot=slot,
                tokens=list(self.tokens),
                prompt_length=len(request.prompt),
                sampling=request.sampling,
                choice=self.index,
                adapter=adapter,
                inputs=request.inputs,
                position_offset=request.short_offset if self.short_rope else 0,
                source_length=self.source_length,
            )
            plan.admissions.append(admission)
        elif self.rewrite_from is not None:
            plan.token_writes.append(TokenWrite(slot, self.rewrite_from, self.tokens[self.rewrite_from :]))
        self.admitted, self.rewrite_from = True, None
        if self.tables_changed:
            self.tables_changed = False
            for table in self.tables:
                table.send(plan, slot, self.num_computed // page_size)
        if self.num_to_encode and request.source:
            plan.encodings.append(Encoding(slot, request.source, self.group.owes_encoder_output))
            self.num_to_encode = 0
        return slot


class SequenceQueues(Protocol):
    """The methods of `RequestQueues` that a group may call."""

    def fork(self, child: Sequence, parent: Sequence, num_computed: int) -> None:
        """Continues `child` from the first `num_computed` tokens of `parent`'s KV cache, which it has in common."""

    def extend(self, sequence: Sequence, start: int) -> None:
        """Lets a sequence in lockstep go on with the tokens that the host has written from index `start` on."""

    def retire(self, sequence: Sequence) -> None: ...


class Group(ABC):
    """One request. Its first sequence computes the prompt, and the others are forked from that."""

    lockstep: ClassVar[bool] = False  # each step's tokens are chosen on the host, from the results of all

    def __init__(self, request: EngineRequest, stop_checker: StopChecker, first_index: int = 0) -> None:
        self.request = request
        self.guided = request.sampling.guided
        self.priority = request.priority
        self.caller_draft = request.draft  # for the samples that have yet to be forked
        first = Sequence(self, first_index, stop_checker)
        first.scoring, first.num_forks = request.sampling.scores_prompt, request.width - 1
        self.sequences = [first]  # the unfinished ones
        self.prompt_scores: list[Token] = []
        self.owes_encoder_output = request.returns_encoder_output
        self.encoder_output: bytes | None = None  # until it is reported
        self.pooled: bytes | None = None
        self.error: RequestFailure | None = None
        self.num_cached_tokens = 0
        self.first_scheduled_time: float | None = None
        self.first_token_time: float | None = None
        self.last_token_time = 0.0

    @property
    def finished(self) -> bool:
        return not self.sequences

    def set_draft(self, draft: Draft | None) -> None:
        self.caller_draft = draft
        for sequence in self.sequences:
            sequence.caller_draft = draft

    def fail(self, error: RequestFailure, queues: SequenceQueues) -> None:
        self.error = error
        self.close(Ending("error"), queues)

    @abstractmethod
    def take(self, sequence: Sequence, tokens: list[Token], queues: SequenceQueues) -> int:
        """Takes the tokens that a step gave one of its sequences. Returns how many the request has gained."""

    @abstractmethod
    def close(self, ending: Ending, queues: SequenceQueues) -> None:
        """Ends the request with what it has."""

    def take_unreported(self) -> list[OutputPart]:
        """The output that is final and has not been returned before."""
        return []

    def outputs(self) -> list[list[Token]]:
        """Each sample or live beam as it stands."""
        return [list(sequence.output) for sequence in self.sequences]
