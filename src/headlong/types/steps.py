"""What the scheduler and a runner exchange for each step: changes, not whole histories. Arrays are float32 bytes."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from headlong.types.adapters import Adapter
from headlong.types.images import ImageEncoding, ImageSpan
from headlong.types.limits import Limits
from headlong.types.sampling import Sampling

MAX_EXPANSION_DEPTH, MAX_EXPANSION_WIDTH = 5, 8


class Rejection(Struct, frozen=True):
    """Verifies a draft chain by rejection sampling, instead of by comparing it with what is sampled anyway."""

    logits: bytes | None  # [tokens, vocab], from which the chain was drawn; None if it was certain
    threshold: float | None  # for the ratio of the probabilities, instead of a random number
    seed: int = 0


class Draft(Struct, frozen=True):
    """A tree of draft tokens whose root is a sequence's last known token."""

    tokens: list[int]
    parents: list[int]  # the index of an earlier node, or -1 for the root; so any prefix is a tree too
    probed: bool = False  # the result must report what every node sampled
    rejection: Rejection | None = None
    from_caller: bool = False  # so it must be verified whole
    num_expanded: int = 0  # instead of `tokens`: this many nodes of the tree from the plan's `expansion`

    @property
    def size(self) -> int:
        return len(self.tokens) or self.num_expanded

    def cut(self, size: int) -> "Draft":
        """Its first `size` nodes."""
        if size >= self.size:
            return self
        num_expanded = min(size, self.num_expanded)
        return replace(
            self, tokens=self.tokens[:size], parents=self.parents[:size], probed=False, num_expanded=num_expanded
        )


class DraftExpansion(Struct, frozen=True):
    """Asks a learned drafter for a tree for each slot: `depth` levels, with `width` nodes expanded at each."""

    slots: list[int]
    depth: int
    width: int

    @classmethod
    def of(cls, slots: list[int], nodes: int, limits: Limits) -> "DraftExpansion":
        """Picks a depth and width from which about `nodes` nodes can be selected."""
        width = min(
            1 << max(0, (nodes - 1).bit_length() - 2), MAX_EXPANSION_WIDTH, limits.max_expansion_rows // len(slots)
        )
        return cls(slots, min(limits.expansion_depth, nodes.bit_length()), width)

    @property
    def num_nodes(self) -> int:
        """Every row yields MAX_EXPANSION_WIDTH candidate children, which costs nothing extra."""
        return MAX_EXPANSION_WIDTH * (1 + (self.depth - 1) * self.width)


class DraftTree(Struct, frozen=True, array_like=True):
    """A learned drafter's tree. Its nodes are linked as a `Draft`'s are, and the likeliest come first."""

    tokens: list[int]
    parents: list[int]
    logprobs: list[float]  # each node's, given its parent


Node: TypeAlias = tuple[int, int]
"""An entry of a step, and a node of its draft or -1 for its last known token."""


class PromptInputs(Struct, frozen=True, kw_only=True):
    """What the model is given for a prompt besides its ids."""

    embeddings: bytes | None = None  # [rows, hidden]; the ids after the model's and the adapter's stand for these
    positions: list[int] | None = None
    images: list[ImageSpan] = []  # in order; the prompt's last token is in none
    second_segment: int = 0  # of a pair of texts, the index from which tokens have the type 1
    num_unpooled: int = 0  # how many of its first tokens pooling leaves out


class Source(Struct, frozen=True, kw_only=True):
    """What an encoder is given: tokens or features."""

    key: bytes  # a digest of the rest
    length: int  # of the encoder's output
    tokens: list[int] = []
    embeddings: bytes | None = None  # as in `PromptInputs`
    features: bytes | None = None  # [frames, bins]


class Encoding(Struct, frozen=True):
    """Runs the encoder on a slot's source and fills its KV cache pages, before the entries run."""

    slot: int
    source: Source
    returned: bool = False  # the result is to hold the encoder's output


class Admission(Struct, frozen=True, kw_only=True):
    """Gives a slot to a sequence, new or resuming."""

    slot: int
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    choice: int = 0  # which of its request's samples this is
    adapter: int = -1  # an adapter slot, or -1 for none
    inputs: PromptInputs | None = None
    position_offset: int = 0  # added to every position
    source_length: int = 0


class TokenWrite(Struct, frozen=True):
    """Replaces a slot's tokens from index `start` on."""

    slot: int
    start: int
    tokens: list[int]


class PageWrite(Struct, frozen=True):
    """Sets one of a slot's page tables from index `start` on."""

    slot: int
    start: int
    pages: list[int]
    table: int = 0


class StateWrite(Struct, frozen=True):
    """Sets a slot's `kernels.data.Folds`, for recurrent layers. None keeps what it has."""

    slot: int
    limit: int
    lag: int
    num_folded: int | None = None  # the tokens in its state, which the plan's page copies bring
    checkpoint: int | None = None  # copy the state into `checkpoint_pages` once it has this many tokens; 0 for never
    checkpoint_pages: list[int] = []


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
        return self.draft.size if self.draft else 0

    @property
    def num_logits(self) -> int:
        return (self.count if self.scored else self.samples) + self.num_drafts


class Transfer(Struct, frozen=True, array_like=True):
    """Copies a KV cache page to or from a slower tier."""

    page: int
    place: int | bytes  # a page in host memory, or a name on disk
    saves: bool


class DiskContents(Struct, frozen=True):
    """What one of a shard's pools of pages has on disk."""

    page_bytes: int
    names: list[bytes]  # least recently used first


class StepPlan(Struct, frozen=True, kw_only=True):
    """The scheduler's output for one step. A runner applies these fields in order."""

    adapter_loads: list[tuple[int, Adapter | None]] = []  # (adapter slot, adapter); None only frees the slot
    admissions: list[Admission] = []
    token_writes: list[TokenWrite] = []
    page_writes: list[PageWrite] = []
    state_writes: list[StateWrite] = []
    transfers: list[Transfer] = []
    page_copies: list[tuple[int, int]] = []  # (source, target)
    expansion: DraftExpansion | None = None
    encodings: list[Encoding] = []
    evicted_images: list[bytes] = []
    images: list[ImageEncoding] = []
    entries: list[Entry] = []

    @property
    def num_rows(self) -> int:
        return sum(entry.count + entry.num_drafts for entry in self.entries)


class Guidance(Struct, frozen=True):
    """Grammar masks and processed logits, which the host adds between a step's forward pass and its sampling."""

    masks: dict[Node, bytes] = {}  # a bit for each token, set if it is allowed
    logits: dict[Node, bytes] = {}


class Token(Struct, frozen=True, array_like=True, gc=False):
    id: int
    logprob: float  # NaN if the logits held a NaN or no finite maximum; +inf if the rules left no token
    rank: int = 0  # this and `packed_top` are set only when the request asked for log-probs
    packed_top: bytes = b""  # the int32 ids of `top`, then their float32 log-probs; a request may have millions
    logits: bytes | None = None
    score: float = 0.0  # of a beam's candidate: its log-prob after the rules
    drafted: bool = False

    @property
    def top(self) -> list[tuple[int, float]]:
        """The likeliest tokens, best first, with their log-probs."""
        packed, half = memoryview(self.packed_top), len(self.packed_top) // 2
        return list(zip(packed[:half].cast("i"), packed[half:].cast("f"), strict=True))


class StepResult(Struct, frozen=True):
    # The tokens that each entry appended (none for a prefill chunk before the last), or a beam's candidates.
    tokens: list[list[Token]]
    # By scored entry: for each known token, the one that follows it.
    scores: dict[int, list[Token]] = {}
    # By probed entry: what its root sampled, and then each node.
    samples: dict[int, list[int]] = {}
    # By slot, the outputs of encodings that were to be returned: [length, hidden].
    encoded: dict[int, bytes] = {}
    pooled: dict[int, bytes] = {}  # by entry, the vector of a text that has ended
    draws: list[int] = []  # in a pipeline, what each logit row sampled


PendingStep: TypeAlias = Callable[[], StepResult]
"""Calling it waits for the device."""


class PlainRunner(Protocol):
    """Each step is a call of `forward` and then of `sample`. Steps run in that order, and are read in that order."""

    limits: Limits

    def forward(self, plan: StepPlan) -> None:
        """Launches the forward pass."""

    def sample(self, guidance: Guidance | None = None) -> PendingStep:
        """Launches sampling."""


class StepRunner(PlainRunner, Protocol):
    """A runner whose logits the host may read between `forward` and `sample`."""

    def read_logits(self, nodes: list[Node]) -> list[bytes]:
        """Waits for the logits from which these nodes are about to sample."""

    def expand_drafts(self, expansion: DraftExpansion) -> list[DraftTree]:
        """Waits for a learned drafter's trees. No step in flight may sample for these slots."""

    def peek(self, guidance: Guidance, nodes: list[Node]) -> list[int | None]:
        """Waits for what these nodes would sample, or None where they cannot, and commits nothing."""

    def open_disk_cache(self, folder: str, max_bytes: int, identity: str) -> list[DiskContents]:
        """`identity` stands for the weights and the options. Each shard adds its layout and its numeric build."""

    def transfer_pages(self, transfers: list[Transfer]) -> list[int]:
        """Makes these transfers between two plans, and waits for the disk. Returns the pages that it could not load."""


class RankRunner(StepRunner, Protocol):
    """What a rank offers. Only the shard that samples runs a method, unless it is collective or gathered."""

    def commit(self, draws: list[int]) -> None:
        """Tells an earlier pipeline stage what each logit row of its oldest step sampled."""


COLLECTIVE_METHODS = ("forward", "sample", "commit")
GATHERED_METHODS = ("open_disk_cache", "transfer_pages")  # the result joins the lists of all shards
