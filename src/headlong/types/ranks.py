"""What crosses between an engine and its ranks."""

from typing import TypeAlias

from msgspec import Struct

from headlong.types.messages import EngineInfo
from headlong.types.steps import GrownTree, Growth, Guidance, Limits, Node, StepPlan, StepResult


class Seat(Struct, frozen=True, kw_only=True):
    """A rank's place. Ranks are numbered stage by stage."""

    rank: int = 0
    tensor_size: int = 1
    num_stages: int = 1
    local_rank: int = 0  # on its host
    num_local: int = 1
    address: str = "127.0.0.1"  # its own, by which the others reach it

    @property
    def num_ranks(self) -> int:
        return self.tensor_size * self.num_stages

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_size

    @property
    def tensor_index(self) -> int:
        return self.rank % self.tensor_size


class Profile(Struct, frozen=True):
    """What a rank tells the others before it loads."""

    processors: str  # names its host, and those that it may use there
    settings: dict[str, str]  # which all must share


class Begin(Struct, frozen=True, tag=True):
    """Answers `Loaded` with what every rank can hold."""

    limits: Limits


class Forward(Struct, frozen=True, tag=True):
    plan: StepPlan


class ReadLogits(Struct, frozen=True, tag=True):
    nodes: list[Node]


class Peek(Struct, frozen=True, tag=True):
    guidance: Guidance
    nodes: list[Node]


class Grow(Struct, frozen=True, tag=True):
    growth: Growth


class Sample(Struct, frozen=True, tag=True):
    guidance: Guidance | None = None


class Commit(Struct, frozen=True, tag=True):
    """Tells an earlier stage what each logit row of its oldest step sampled. Lengths and accepted paths follow."""

    draws: list[int]


class DraftStep(Struct, frozen=True, tag=True):
    """A whole step of the draft model."""

    plan: StepPlan


class Dismiss(Struct, frozen=True, tag=True):
    """The engine's last word."""

    failure: str | None = None


Instruction: TypeAlias = Begin | Forward | ReadLogits | Peek | Grow | Sample | Commit | DraftStep | Dismiss


class Loaded(Struct, frozen=True, tag=True):
    limits: Limits  # the most that fit this rank's memory


class Ready(Struct, frozen=True, tag=True):
    info: EngineInfo
    draft_limits: Limits | None = None


class Answer(Struct, frozen=True, tag=True):
    """To `ReadLogits`, `Peek` or `Grow`."""

    logits: list[bytes] = []
    tokens: list[int | None] = []
    trees: list[GrownTree] = []


class Sampled(Struct, frozen=True, tag=True):
    result: StepResult


class Drafted(Struct, frozen=True, tag=True):
    result: StepResult


class Failed(Struct, frozen=True, tag=True):
    reason: str
    error_type: str = "EngineError"  # a class in types/errors.py


Reply: TypeAlias = Loaded | Ready | Answer | Sampled | Drafted | Failed
