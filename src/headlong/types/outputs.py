"""What a caller gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeAlias, TypeVar

FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "timeout", "error"]
StopReason: TypeAlias = str | int | list[int] | None
Fault: TypeAlias = Literal["request", "processor", "model", "engine"]
"""What failed: the request's own grammar, bans or biases; a logits processor; the model's numbers; or the engine."""
Phase: TypeAlias = Literal["waiting", "prefill", "decoding", "paused", "finished"]
Tensor: TypeAlias = Any
"""A `torch.Tensor` in host memory. Naming the class would import torch."""
_Pooled = TypeVar("_Pooled")


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-prob and rank in the model's raw distribution, unless `logprobs_mode` says otherwise."""

    logprob: float
    rank: int
    """1 is the likeliest. Among equals, the lower id ranks first."""
    decoded_token: str | None = field(default=None, compare=False)
    """What the token adds to a text, with U+FFFD for part of a character. None if the model has no tokenizer."""
    drafted: bool = field(default=False, compare=False)
    """The token was chosen, and a draft had guessed it. This tells how it was found, and is no part of the answer."""


@dataclass(kw_only=True, slots=True)
class CompletionOutput:
    """One continuation. In a stream, `output_kind` says how much of its text, tokens, log-probs and logits."""

    index: int
    text: str
    token_ids: list[int]
    """Includes the EOS or stop token that ended the output."""
    logprobs: Sequence[dict[int, Logprob]] | None
    """For each token: the chosen one first, then the likeliest that were asked for."""
    cumulative_logprob: float
    finish_reason: FinishReason | None
    stop_reason: StopReason
    """The entry of `stop`, `stop_token_ids` or `stop_words` that matched; None for EOS."""
    generation_logits: Tensor | None = None
    """float32 [tokens, vocab]: the raw logits from which each token was chosen."""
    message: dict[str, Any] | None = field(default=None, compare=False)
    """From `LLM.chat`: the text as a message in OpenAI's shape, with its reasoning and tool calls apart."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """Moments on the `time.monotonic()` clock; None until they have happened."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass(kw_only=True, slots=True)
class RequestOutput:
    request_id: Any
    """The engine's number for the request, or the name that its caller gave it."""
    client_id: Any
    prompt: str | None = None
    """None if it was given only as token ids."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    finished: bool
    error: str | None
    fault: Fault | None = None
    """Whose fault the error is."""
    metrics: RequestMetrics
    prompt_logprobs: Sequence[dict[int, Logprob] | None] | None = None
    """For each prompt token; None for the first, and for a soft prompt's. A stream has it in its first update."""
    context_logits: Tensor | None = None
    """float32 [prompt, vocab]. A stream has it in its first update."""
    encoder_output: Tensor | None = None
    """float32 [length, hidden]. A stream has it in its first update."""
    decoder_prompt_token_ids: list[int] | None = None
    """An encoder-decoder's decoder prompt, to which `prompt_logprobs` and `context_logits` then refer."""
    lora_request: Any = None
    """The request's adapter, as it was given."""
    pooled: list[float] | None = None
    """For a request with `pooling`: its embedding, its probabilities or its one score."""


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]
    label: str
    """The name of the likeliest class."""

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class PoolingRequestOutput(Generic[_Pooled]):
    """What `LLM.embed`, `LLM.classify` and `LLM.score` return for each text or pair."""

    request_id: Any
    outputs: _Pooled
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


@dataclass(kw_only=True, slots=True)
class BeamSearchSequence:
    """Its `tokens` and `text` begin with the prompt's. The log-probs are those of the tokens that follow."""

    tokens: list[int]
    text: str
    logprobs: Sequence[dict[int, Logprob]]
    cum_logprob: float
    finish_reason: FinishReason | None
    stop_reason: StopReason


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """Best first."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RequestState:
    """A live request, as of the last step. Of a finished one, only `state` is known."""

    state: Phase
    priority: float | None
    num_prompt_tokens: int
    num_computed_prompt_tokens: int
    token_ids: list[list[int]]
    """The output so far, for each sample or live beam."""
    logprobs: list[list[float]]
    """The log-prob of each token in `token_ids`."""


def _counter(help: str) -> int:
    return field(default=0, metadata={"kind": "counter", "help": help})


def _gauge(help: str) -> int:
    return field(default=0, metadata={"kind": "gauge", "help": help})


@dataclass(frozen=True, kw_only=True, slots=True)
class Stats:
    """Counters since start-up, then gauges as of the last step."""

    steps: int = _counter("Steps of the engine.")
    preemptions: int = _counter("Times that a sequence was preempted to make room.")
    prompt_tokens: int = _counter("Prompt tokens of the requests that have started.")
    prefix_hit_tokens: int = _counter("Of those, the ones that came from the prefix cache.")
    generated_tokens: int = _counter("Tokens generated. A step of a beam search counts as one.")
    drafts: int = _counter("Drafts that were checked: at most one for a sequence in a step.")
    draft_tokens: int = _counter("Draft tokens that were checked.")
    accepted_tokens: int = _counter("Of those, the ones that were right.")
    accepted_by_depth: tuple[int, ...] = field(
        default=(), metadata={"kind": "vector", "help": "The same, by their depth in the draft, from the first."}
    )

    running: int = _gauge("Sequences in the batch.")
    waiting: int = _gauge("Sequences outside it: queued or paused.")
    used_pages: int = _gauge("KV cache pages held by live requests. Those kept only for prefix reuse do not count.")
    total_pages: int = _gauge("KV cache pages in all.")
