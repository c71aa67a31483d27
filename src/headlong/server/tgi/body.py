"""The bodies of TGI's routes, and what they mean to the engine."""

import secrets
from typing import Annotated, ClassVar

from msgspec import Meta, field

from headlong.inputs.text.fitting import encode_prompt
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.server.body import Body, Json, Unsupported, doc, put
from headlong.server.openai import dialects
from headlong.server.openai.body import PARAMS, OpenAiBody
from headlong.server.openai.chat import ChatBody
from headlong.server.schemas import any_of
from headlong.server.sender import Sender
from headlong.server.tgi.limits import TgiLimits
from headlong.types.errors import RequestError
from headlong.types.messages import EngineInfo
from headlong.types.requests import SamplingParams

_PROMISED_TOKENS = 1024  # of a larger `max_new_tokens`, only this many are sure to fit in the context
_ALIASES = {"max_tokens": "max_new_tokens", "stop_sequences": "stop", "repeat_penalty": "repetition_penalty"}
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


class GenerateParameters(Sender):
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    best_of: int = 1
    watermark: bool = False
    grammar: Annotated[Json | None, doc("A type, regex or json, and a value")] = None
    adapter_id: str | None = None

    truncate: Annotated[int | None, doc("Keep this many of the input's last tokens")] = None
    max_new_tokens: int | None = None
    stop: tuple[str, ...] = ()

    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0
    return_full_text: Annotated[bool | None, doc("By default true only on / and /invocations")] = None

    aliases: ClassVar = _ALIASES
    hints: ClassVar = ("stream", *dialects.HINTS)
    unsupported: ClassVar = _UNSUPPORTED
    names_path: ClassVar = False

    @property
    def samples(self) -> bool:
        filters = (self.top_k, self.top_p, self.typical_p) != (None,) * 3
        return bool(self.do_sample) or self.temperature not in (None, 1) or filters

    @property
    def reshapes_logits(self) -> bool:
        neutral = (self.temperature or 1, self.repetition_penalty, self.frequency_penalty) == (1, 1, 0)
        return not neutral or any((self.top_k, self.top_p, self.typical_p, self.grammar, self.watermark))


class GenerateBody(Sender, kw_only=True):
    inputs: str
    parameters: Annotated[GenerateParameters, doc("Without any, the output is sampled")] = field(
        default_factory=lambda: GenerateParameters(do_sample=True)
    )
    stream: Annotated[bool, doc("Only on / and /invocations; the other routes decide it")] = False

    hints: ClassVar = (*dialects.HINTS, "model")  # which has already chosen among several models
    unsupported: ClassVar = _UNSUPPORTED | dict.fromkeys(
        [*GenerateParameters.__struct_fields__, *_ALIASES], Unsupported(advice="put it in parameters")
    )

    @classmethod
    def rearrange(cls, values: Json) -> None:
        """Some clients can add a sender's field only beside `parameters`, and others only within."""
        if isinstance(parameters := values.get("parameters"), dict):
            for name in Sender.__struct_fields__:
                put(values, name, parameters.get(name), f"parameters.{name}")

    @property
    def wants_details(self) -> bool:
        return self.parameters.details or self.parameters.decoder_input_details

    def check(self, limits: TgiLimits) -> None:
        """The rules in which TGI is stricter than the engine. A stream reports these in an event, with status 200."""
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
            ("seed", (p.seed or 0) < 0, "must be at least 0"),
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


class TokenizeBody(Body):
    inputs: str

    hints: ClassVar = ("parameters", "model")


class ChatTokenizeBody(ChatBody):
    """A client may send the whole body of its chat, of which only what shapes the prompt matters."""

    hints: ClassVar = {*OpenAiBody.__struct_fields__, *dialects.HINTS, "top_logprobs"} - {"model"}
    unsupported: ClassVar = {name: dialects.UNSUPPORTED[name] for name in ("chat_template", "documents", "system")}


class VertexBody(Sender, kw_only=True):
    """Vertex AI's envelope. Its sender's fields hold for every instance, and only texts come back."""

    instances: Annotated[list[Annotated[Json, any_of(GenerateBody, ChatBody)]], Meta(min_length=1, max_length=256)]

    def read_instances(self) -> list[GenerateBody | ChatBody]:
        """A prediction is only text, so nothing else is computed."""
        bodies: list[GenerateBody | ChatBody] = []
        for instance in self.instances:
            for name, value in self.given(Sender.__struct_fields__).items():
                put(instance, name, value, name)
            if "messages" in instance:
                unwanted = dict.fromkeys(("stream", "stream_options", "logprobs", "top_logprobs", "prompt_logprobs"))
                bodies.append(chat := ChatBody.read(instance | unwanted))
                chat.stream = False  # even if it is among the options
                for name, count in chat.given(("n", "best_of", "beam_width")).items():
                    if count != 1:  # a prediction is one string, and the limits count by request
                        raise RequestError(name, "must be 1 in an instance")
            else:
                bodies.append(body := GenerateBody.read(instance | {"stream": False}))
                p = body.parameters
                p.do_sample = p.do_sample is not False
                p.details, p.decoder_input_details, p.top_n_tokens = False, False, 0
        return bodies


def _constraint(grammar: Json | None) -> Json:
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
