"""What a caller asks for. Values are checked when the request is submitted."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""

MAX_LOGPROBS = 20


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to decode."""

    max_tokens: int | None = None
    """Most tokens to generate. Unset or too large, it becomes the rest of the context."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """Sample among the k likeliest tokens and their ties. 0 and -1 keep all."""
    top_p: float = 1.0
    """After `top_k`, keep the fewest likeliest tokens whose probabilities reach this sum, and their ties."""
    seed: int | None = None
    """A uint64. Unset, one is drawn at submit."""
    stop: str | Sequence[str] | None = None
    """Strings that end the output. Only generated text is searched."""
    stop_token_ids: Sequence[int] | None = None
    """Tokens that end the output, besides the model's EOS ids."""
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    """Keep the text of the stop string or stop token."""
    skip_special_tokens: bool = True
    logprobs: int | None = None
    """Return each chosen token's log-prob, and those of this many of the likeliest tokens (0 to 20)."""


@dataclass(slots=True)
class Request:
    """What to run."""

    prompt: Prompt
    params: SamplingParams = field(default_factory=SamplingParams)
    _: KW_ONLY
    streaming: bool = False
    """Deliver an update after every step, not only at the end."""
    priority: float = 0.5
    """From 0 to 1. Higher goes first, and equal priorities go in order of arrival."""
    client_id: Any = None
    """Opaque; echoed in every output."""
