"""The body of a request to generate, and what it means to the engine."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from headlong.inputs.text.fitting import encode_prompt
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.server.body import Fields, Unsupported, plain_fields
from headlong.server.openai import dialects
from headlong.server.openai.call import PARAMS
from headlong.server.sender import FIELDS as SENDER_FIELDS
from headlong.server.sender import Sender
from headlong.server.tgi.limits import TgiLimits
from headlong.types.errors import RequestError
from headlong.types.messages import EngineInfo
from headlong.types.requests import SamplingParams

_PROMISED_TOKENS = 1024  # of a larger `max_new_tokens`, only this many are sure to fit in the context


@dataclass(frozen=True, kw_only=True)
class Parameters:
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    best_of: int = 1
    watermark: bool = False
    grammar: dict[str, Any] | None = None
    adapter_id: str | None = None

    truncate: int | None = None
    max_new_tokens: int | None = None
    stop: Sequence[str] = ()

    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0
    return_full_text: bool = False

    @property
    def samples(self) -> bool:
        filters = (self.top_k, self.top_p, self.typical_p) != (None,) * 3
        return self.do_sample or self.temperature not in (None, 1) or filters

    @property
    def reshapes_logits(self) -> bool:
        neutral = (self.temperature or 1, self.repetition_penalty, self.frequency_penalty) == (1, 1, 0)
        return not neutral or any((self.top_k, self.top_p, self.typical_p, self.grammar, self.watermark))


_KINDS = plain_fields(Parameters)
ALIASES = {"max_tokens": "max_new_tokens", "stop_sequences": "stop", "repeat_penalty": "repetition_penalty"}
_HINTS = ("stream", *dialects.HINTS)  # TGI's clients send `stream` even where the route decides it
_USE_V1 = "use /v1/completions"
_DEFAULTS = SamplingParams()
_UNSUPPORTED = {
    **dialects.UNSUPPORTED,
    **dict.fromkeys(dialects.TOKEN_LIMITS, Unsupported([-1], "use max_new_tokens")),
    **{name: Unsupported([[], {}], _USE_V1) for name in PARAMS},
    **{name: Unsupported([value], _USE_V1) for name in PARAMS if (value := getattr(_DEFAULTS, name)) is not None},
    "min_new_tokens": Unsupported([0], _USE_V1),
    "response_format": Unsupported([{"type": "text"}], "use grammar"),
}
_MISPLACED = _UNSUPPORTED | dict.fromkeys([*_KINDS, *ALIASES], Unsupported(advice="put it in parameters"))


@dataclass(frozen=True)
class TgiCall:
    inputs: str
    parameters: Parameters
    stream: bool
    sender: Sender

    @classmethod
    def parse(cls, fields: Fields, *, stream: bool = False, **defaults: Any) -> Self:
        """Checks only types."""
        inputs = fields.require("inputs", str)
        given = Fields(fields.take("parameters", dict[str, Any], {"do_sample": True}))
        given.rename(ALIASES)
        parameters = Parameters(**defaults | given.take_each(_KINDS))
        # Some clients can add a field only beside `parameters`, and others only within.
        for name, value in given.take_each(SENDER_FIELDS).items():
            fields.add(name, value, f"parameters.{name}")
        call = cls(inputs, parameters, stream, Sender.take(fields))
        for level, unsupported in ((given, _UNSUPPORTED), (fields, _MISPLACED)):
            level.skip(_HINTS)
            level.finish(unsupported)
        return call

    @property
    def wants_details(self) -> bool:
        return self.parameters.details or self.parameters.decoder_input_details

    def check(self, limits: TgiLimits) -> None:
        """The rules in which TGI is stricter than the engine."""
        p = self.parameters
        ranges = {
            "best_of": (1, limits.max_best_of),
            "top_k": (1, 2**31 - 1),
            "frequency_penalty": (-2, 2),
            "top_n_tokens": (0, limits.max_top_n_tokens),
            "truncate": (1, limits.max_input_tokens),
            "max_new_tokens": (1, 2**32 - 1),
        }
        for name, (low, high) in ranges.items():
            if (value := getattr(p, name)) is not None and not low <= value <= high:
                raise RequestError(name, f"must be from {low} to {high}, not {value}")
        faults = [
            ("inputs", not self.inputs, "cannot be empty"),
            ("temperature", p.temperature is not None and p.temperature <= 0, "must be above 0; omit it to be greedy"),
            ("top_p", p.top_p is not None and not 0 < p.top_p < 1, "must be above 0 and below 1"),
            ("typical_p", p.typical_p is not None and not 0 < p.typical_p < 1, "must be above 0 and below 1"),
            ("best_of", p.best_of > 1 and not p.samples and p.temperature is None, "above 1 needs sampling"),
            ("best_of", p.best_of > 1 and self.stream, "must be 1 in a stream"),
            ("seed", p.best_of > 1 and p.seed is not None, "cannot be set when `best_of` is above 1"),
            ("decoder_input_details", p.decoder_input_details and self.stream, "is not available in a stream"),
        ]
        for name, at_fault, problem in faults:
            if at_fault:
                raise RequestError(name, problem)

    def fit(self, tokenizer: Tokenizer, engine: EngineInfo, limits: TgiLimits) -> list[int]:
        """The prompt's tokens after truncation, if they leave room for the output."""
        truncate, wanted = self.parameters.truncate, self.parameters.max_new_tokens or 1
        kept = encode_prompt(tokenizer, self.inputs, engine, keep_last=truncate)
        if len(kept) > limits.max_input_tokens:
            raise RequestError("inputs", f"has {len(kept)} tokens, and the limit is {limits.max_input_tokens}")
        if min(wanted, _PROMISED_TOKENS) > (room := limits.room_after(len(kept))):
            if limits.is_encoder_decoder:
                raise RequestError("max_new_tokens", f"must be <= {room}, not {wanted}")
            raise RequestError(
                "inputs",
                f"tokens + `max_new_tokens` must be <= {limits.max_total_tokens}, not {len(kept)} + {wanted}",
            )
        return kept

    def sampling_params(self) -> SamplingParams:
        p = self.parameters
        scored = self.stream or self.wants_details or p.best_of > 1
        return SamplingParams(
            max_tokens=p.max_new_tokens,
            stop=[stop for stop in p.stop if stop],
            skip_special_tokens=False,  # so that a stop string can name one
            repetition_penalty=p.repetition_penalty,
            frequency_penalty=p.frequency_penalty,
            relative_frequency_penalty=p.frequency_penalty != 0,
            temperature=(p.temperature or 1) if p.samples else 0,
            top_k=p.top_k or 0,
            top_p=p.top_p or 1,
            typical_p=p.typical_p or 1,
            seed=secrets.randbits(64) if p.seed is None else p.seed,  # drawn here, since the reply reports it
            n=p.best_of,
            logprobs=p.top_n_tokens if scored else None,
            logprobs_mode="processed" if scored and p.reshapes_logits else "raw",  # raw is cheaper where they agree
            prompt_logprobs=0 if p.decoder_input_details else None,
            **_constraint(p.grammar),
        )


def _constraint(grammar: dict[str, Any] | None) -> dict[str, Any]:
    match grammar:
        case None:
            return {}
        case {"type": "regex", "value": str(pattern)}:
            return {"regex": pattern}
        case {"type": "json" | "json_object", "value": dict() | str() as schema}:
            return {"json_schema": schema}
        case {"type": "json_schema", "value": {"schema": dict() | str() as schema}}:
            return {"json_schema": schema}
    raise RequestError("grammar", "must have a type and a value: regex and a string, or json and a schema")
