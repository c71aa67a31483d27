"""The commands and events between the client and the engine loop, whether that runs in a thread or a process."""

from typing import Literal, TypeAlias

from msgspec import Struct

from headlong.types.adapters import Adapter, ExpertsTarget, NormTarget, TableTargets, Target
from headlong.types.images import Pixels
from headlong.types.limits import Limits
from headlong.types.lookahead import DEFAULT_LOOKAHEAD, LookaheadConfig
from headlong.types.outputs import Fault, FinishReason, Phase, RequestMetrics, Stats, StopReason
from headlong.types.pooling import Pooler
from headlong.types.requests import Markup
from headlong.types.sampling import Sampling
from headlong.types.steps import Draft, PromptInputs, Source, Token


class EncoderInfo(Struct, frozen=True):
    feature_shape: tuple[int, int] | None  # frames and bins; None if it takes tokens


class FallbackInfo(Struct, frozen=True):
    """Of a model that was traced from transformers' code."""

    code: str  # such as "transformers 5.27.1"
    torch_ops: dict[str, int]  # how often a step runs each op for which the engine has no kernel
    takes_soft_prompts: bool
    renames: dict[str, str]  # for adapters whose tensors have the checkpoint's names, and not the model's


class ModelInfo(Struct, frozen=True, kw_only=True):
    """What requests are checked against."""

    vocab_size: int
    hidden_size: int
    num_positions: int
    short_context: int = 0  # a sequence within this many positions uses the short-context RoPE frequencies
    targets: list[Target] = []
    experts: list[ExpertsTarget] = []
    norms: list[NormTarget] = []
    tables: TableTargets | None = None
    adapter_dtype: str = "float32"
    renames: dict[str, str] = {}  # for adapters' tensors, as for the model's
    unused: list[str] = []
    encoder: EncoderInfo | None = None
    fallback: FallbackInfo | None = None
    pooler: Pooler | None = None
    has_token_types: bool = False  # it tells the second text of a pair from the first


class MatrixSizes(Struct, frozen=True):
    """Weights of one kind, summed over the model."""

    format: str  # in which they are multiplied: a dtype, "fp8" or one of GGUF's forms
    values: int
    bytes: int  # as held, with their scales
    share: float = 1.0  # the fraction that one token uses; below 1 for MoE's routed experts


class AttentionSizes(Struct, frozen=True):
    window: int  # how many tokens a row sees, or 0 for all
    cell_bytes: int  # of one token's KV cache entry
    cell_multiplications: int  # for one row to attend to that entry


class Sizes(Struct, frozen=True, kw_only=True):
    """What a forward pass must read and multiply. Norms and biases are too small to count."""

    layers: list[MatrixSizes]
    head: list[MatrixSizes]
    attention: list[AttentionSizes]  # by layer
    dtype: str  # of activations
    state_bytes: int = 0  # of one sequence's recurrent states


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What the engine settled on at start-up."""

    device: str  # "cpu" or "cuda"
    hardware: str  # such as "NVIDIA H100 80GB HBM3"
    weights_dtype: str
    cache_dtype: str
    model: ModelInfo
    limits: Limits
    threads: int = 0  # of one shard, if it runs on a CPU
    numa_shards: int = 1  # in each rank
    sizes: Sizes | None = None  # only of a model that one device holds whole, and that has no encoder

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size


class Stops(Struct, frozen=True, kw_only=True):
    """What ends an output before `max_tokens` does."""

    eos_ids: frozenset[int] = frozenset()
    token_ids: frozenset[int] = frozenset()
    words: tuple[list[int], ...] = ()
    strings: tuple[str, ...] = ()
    min_tokens: int = 0
    skip_special_tokens: bool = True  # in the text where the strings are sought
    markup: tuple[Markup, ...] = ()  # spans in which neither stop strings nor stop words count


class ThoughtLimit(Struct, frozen=True):
    thought: Markup
    max_tokens: int  # between its markers
    ending: list[int]  # the tokens that are then forced


class BeamOptions(Struct, frozen=True, kw_only=True):
    length_penalty: float = 1.0
    early_stopping: Literal["at_once", "heuristic", "never"] = "heuristic"
    diversity_rate: float = 0.0


class EngineRequest(Struct, frozen=True, kw_only=True):
    """A request that has been checked and tokenized, with every default filled in."""

    id: int
    prompt: list[int]  # the decoder's
    max_tokens: int
    sampling: Sampling = Sampling()
    stops: Stops = Stops()
    width: int = 1  # samples or beams
    num_outputs: int = 1  # how many of the best are returned
    best_per_token: bool = False
    beams: BeamOptions | None = None
    grammar: str | None = None  # the key that it was compiled under
    thought_limit: ThoughtLimit | None = None
    has_processors: bool = False  # in the caller's process
    watermark: tuple[float, float] | None = None  # gamma and delta
    adapter: bytes | None = None  # its key
    inputs: PromptInputs | None = None
    pixels: dict[bytes, Pixels] = {}  # by the keys of its images
    short_length: int = 0  # a sequence of at most this many tokens uses the short-context RoPE frequencies
    short_offset: int = 0  # where those frequencies start in the RoPE table
    source: Source | None = None
    returns_encoder_output: bool = False
    extra_keys: dict[int, bytes] = {}  # by prompt index, what besides the token's id goes into its prefix cache key
    salts: dict[int, bytes] = {}  # cache salts, by the prompt index from which each applies
    drafters: tuple[str, ...] = ()
    prediction: list[int] = []  # text that the output is likely to repeat
    lookahead: LookaheadConfig = DEFAULT_LOOKAHEAD
    draft: Draft | None = None  # the caller's, for the start of the output
    acceptance_threshold: float | None = None  # also for its later drafts
    priority: float = 0.5
    fairness_key: int | str | None = None  # requests with the same key are one tenant
    streaming: bool = False
    arrival_time: float = 0.0
    deadline: float | None = None

    @property
    def tenant(self) -> int | str:
        """The unit of fair scheduling: slots are shared equally among tenants."""
        return self.id if self.fairness_key is None else self.fairness_key

    @property
    def scope(self) -> tuple[bytes, ...]:
        """The cache salts. Only requests with the same scope may share sources or draft from each other's outputs."""
        return tuple(self.salts[index] for index in sorted(self.salts))


class Submit(Struct, frozen=True, tag=True):
    requests: list[EngineRequest]


class Cancel(Struct, frozen=True, tag=True):
    id: int


class Pause(Struct, frozen=True, tag=True):
    id: int


class Resume(Struct, frozen=True, tag=True):
    id: int


class SetPriority(Struct, frozen=True, tag=True):
    id: int
    priority: float


class SetDraft(Struct, frozen=True, tag=True):
    id: int
    draft: Draft | None


class Inspect(Struct, frozen=True, tag=True):
    """Answered by one `Snapshot`, in the order of asking."""

    id: int


class AddAdapter(Struct, frozen=True, tag=True):
    adapter: Adapter


class DropAdapter(Struct, frozen=True, tag=True):
    """Sent only when no open request uses the adapter."""

    key: bytes


class Wake(Struct, frozen=True, tag=True):
    """Makes the loop take a turn and report, as when one of its threads has finished a task."""


class Shutdown(Struct, frozen=True, tag=True):
    pass


Command: TypeAlias = (
    Wake | Submit | Cancel | Pause | Resume | SetPriority | SetDraft | Inspect | AddAdapter | DropAdapter | Shutdown
)


class OutputPart(Struct, frozen=True, array_like=True):
    """New tokens of one of a request's outputs. Exactly one part of each output, its last, has a finish reason."""

    index: int
    tokens: list[Token]
    finish_reason: FinishReason | None = None
    stop_reason: StopReason = None


class RequestFailure(Struct, frozen=True, array_like=True):
    """Why a request failed."""

    fault: Fault
    message: str


class Update(Struct, frozen=True, kw_only=True):
    """A request's new output. Exactly one update of each request, its last, is `finished`."""

    id: int
    parts: list[OutputPart]
    metrics: RequestMetrics
    finished: bool = False
    num_cached_tokens: int = 0
    prompt_scores: list[Token] | None = None  # sent once: for each prompt token, the one that follows it
    encoder_output: bytes | None = None  # sent once
    pooled: bytes | None = None  # a pooling model's vector, in the last update
    error: RequestFailure | None = None


class Snapshot(Struct, frozen=True, kw_only=True):
    phase: Phase
    priority: float | None = None
    prompt_length: int = 0
    num_computed: int = 0  # of the prompt's tokens
    outputs: list[list[Token]] = []


class StepTiming(Struct, frozen=True, array_like=True):
    seconds: float  # how long it was the oldest step in flight
    num_sequences: int
    num_started: int  # sequences that joined the batch
    has_prompts: bool
    token_gaps: dict[float, int]  # how many requests had waited so many seconds since their previous tokens


class Report(Struct, frozen=True, tag=True):
    updates: list[Update]
    stats: Stats
    snapshots: list[Snapshot] = []
    steps: list[StepTiming] = []
    busy: bool = False  # another report will follow without any command


class ProcessorCall(Struct, frozen=True):
    """Rows of logits on their way to a request's processors, each with the tokens that precede it."""

    id: int
    tokens: list[list[int]]
    logits: list[bytes]


Edits: TypeAlias = list[bytes | RequestFailure]
"""Each row's processed logits, or why its processors failed."""


class ProcessorCalls(Struct, frozen=True, tag=True):
    """Each call is answered by its own `ProcessorReply` as soon as it is done."""

    calls: dict[int, ProcessorCall]  # by ticket


class ProcessorReply(Struct, frozen=True, tag=True):
    ticket: int
    edits: Edits


class CompileGrammar(Struct, frozen=True, tag=True):
    """Handled beside the engine's loop, and answered by a `GrammarCompiled`."""

    key: str
    definition: str  # as JSON
    vocab_size: int
    tokenizer: bytes | None = None  # an adapter's own, serialized
    adapter: bytes | None = None  # or else that adapter's key


class GrammarCompiled(Struct, frozen=True, tag=True):
    key: str
    error_type: str | None = None
    message: str = ""


class Logged(Struct, frozen=True, tag=True):
    """A warning or an error of the engine's process, for the caller's own log."""

    logger: str
    level: int
    message: str


class DropGrammar(Struct, frozen=True, tag=True):
    key: str


class Starting(Struct, frozen=True, tag=True):
    stage: str  # what the engine has begun to do, as the start of a sentence


class Started(Struct, frozen=True, tag=True):
    info: EngineInfo


class Stopped(Struct, frozen=True, tag=True):
    """The last message of an engine, even if it never started, and of a rank that has failed."""

    reason: str
    error_type: str = "EngineError"  # a class in types/errors.py


Event: TypeAlias = Starting | Started | Report | Stopped

# What crosses the socket to an engine in another process. A thread's engine gets the extra ones as calls.
ToEngine: TypeAlias = Command | ProcessorReply | CompileGrammar | DropGrammar
FromEngine: TypeAlias = Event | ProcessorCalls | GrammarCompiled | Logged
