"""Turns a caller's request into a job for the engine, or refuses it by the name of the field at fault."""

import math
import numbers
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from headlong.text.tokenizer import Tokenizer
from headlong.types.errors import RequestError
from headlong.types.messages import Job
from headlong.types.requests import MAX_LOGPROBS, Prompt, Request, SamplingParams
from headlong.types.steps import Sampling


@dataclass(frozen=True)
class JobMaker:
    tokenizer: Tokenizer | None
    vocab_size: int
    max_model_len: int
    eos_ids: frozenset[int]

    def make(self, job_id: int, request: Request) -> Job:
        arrival_time = time.monotonic()
        if not isinstance(request, Request):
            raise RequestError("request", f"must be a Request, not {type(request).__name__}")
        params = request.params
        if not isinstance(params, SamplingParams):
            raise RequestError("params", f"must be SamplingParams, not {type(params).__name__}")
        sampling = self._sampling(params)
        prompt = self._prompt(request.prompt)
        max_tokens = self.max_model_len - len(prompt)
        if params.max_tokens is not None:
            max_tokens = min(max_tokens, _integer("max_tokens", params.max_tokens, 1))
        _flag("include_stop_str_in_output", params.include_stop_str_in_output)
        stop_token_ids = () if params.stop_token_ids is None else params.stop_token_ids
        return Job(
            id=job_id,
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            eos_ids=frozenset() if _flag("ignore_eos", params.ignore_eos) else self.eos_ids,
            stop_token_ids=frozenset(self._token_ids("stop_token_ids", stop_token_ids)),
            stop=self._stop_strings(params.stop),
            skip_special_tokens=_flag("skip_special_tokens", params.skip_special_tokens),
            priority=_number("priority", request.priority, 0, 1),
            streaming=_flag("streaming", request.streaming),
            arrival_time=arrival_time,
        )

    def require_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(field, "cannot be text: this model has no tokenizer.json")
        return self.tokenizer

    def _sampling(self, params: SamplingParams) -> Sampling:
        top_k = _integer("top_k", params.top_k, -1)
        top_p = _number("top_p", params.top_p, 0, 1)
        if top_p == 0:
            raise RequestError("top_p", "must be above 0")
        return Sampling(
            temperature=_number("temperature", params.temperature, 0),
            top_k=top_k if 0 < top_k < self.vocab_size else 0,
            top_p=top_p,
            seed=secrets.randbits(64) if params.seed is None else _integer("seed", params.seed, 0, 2**64 - 1),
            logprobs=None
            if params.logprobs is None
            else _integer("logprobs", params.logprobs, 0, min(MAX_LOGPROBS, self.vocab_size)),
        )

    def _prompt(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, Mapping):
            if set(prompt) not in ({"prompt"}, {"prompt_token_ids"}):
                raise RequestError("prompt", f"must have one key, prompt or prompt_token_ids, not {list(prompt)}")
            [prompt] = prompt.values()
        if isinstance(prompt, str):
            # A tokenizer may add a BOS to nothing, which would hide the caller's mistake.
            prompt = self.require_tokenizer("prompt").encode(prompt) if prompt else []
        tokens = self._token_ids("prompt", prompt)
        if not tokens:
            raise RequestError("prompt", "is empty")
        if len(tokens) >= self.max_model_len:
            raise RequestError(
                "prompt",
                f"has {len(tokens)} tokens, which leaves no room for output within max_model_len={self.max_model_len}",
            )
        return tokens

    def _token_ids(self, field: str, values: Any) -> list[int]:
        if hasattr(values, "tolist"):  # an array or a tensor
            values = values.tolist()
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise RequestError(field, f"must be a list of token ids, not {type(values).__name__}")
        tokens = [value if type(value) is int else _integer(field, value, 0) for value in values]
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            bad = next(token for token in tokens if not 0 <= token < self.vocab_size)
            raise RequestError(
                field, f"holds the id {_brief(bad)}, which is outside the vocabulary of {self.vocab_size}"
            )
        return tokens

    def _stop_strings(self, stop: Any) -> tuple[str, ...]:
        strings = () if stop is None else tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
        for string in strings:
            if not isinstance(string, str) or not string:
                raise RequestError("stop", f"must hold non-empty strings, not {_brief(string)}")
            if any("\ud800" <= character <= "\udfff" for character in string):
                raise RequestError("stop", "holds a lone surrogate, which is not text")
            self.require_tokenizer("stop")
        return strings


def _integer(field: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise RequestError(field, f"must be an integer {_bounds(low, high)}, not {_brief(value)}")
    return int(value)


def _number(field: str, value: Any, low: float, high: float = math.inf) -> float:
    # Comparisons reject NaN, and unlike float() they cannot overflow on a huge integer.
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= value <= min(high, 1e308):  # type: ignore[operator]
        raise RequestError(field, f"must be a finite number {_bounds(low, high)}, not {_brief(value)}")
    return float(value)


def _flag(field: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise RequestError(field, f"must be True or False, not {_brief(value)}")
    return value


def _bounds(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else text[:37] + "..."
