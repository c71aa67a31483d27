"""The fields that chat and completions share, and their translation into a `Call`.

Types are checked here. Most ranges are left to the engine's own checks, which run at submit.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, defstruct

from headlong.inputs.text.constraints import ANY_OBJECT, NESTED_NAMES
from headlong.inputs.text.fields import MAX_NAME
from headlong.loader.generation import apply_defaults
from headlong.server.body import Body, Json, doc, plain_fields, put
from headlong.server.call import Call
from headlong.server.openai.dialects import ALIASES, HINTS, TOKEN_LIMITS, UNSUPPORTED
from headlong.server.openai.structure import ResponseFormat, StructuredOutputs
from headlong.server.sender import Sender
from headlong.server.service import Service
from headlong.types.errors import RequestError
from headlong.types.requests import GRAMMAR_FIELDS, Request, SamplingParams

_TGI_NAMES = ("tgi", "dummy")  # the second is what huggingface_hub sends to a server that it knows only by its URL

_NOT_SENT = {*UNSUPPORTED, *HINTS, "structured_outputs"}  # the last has a struct of its own
PARAMS = {name: kind for name, kind in plain_fields(SamplingParams).items() if name not in _NOT_SENT}
# The names under which a constraint comes as it is, with the field of `SamplingParams` for each.
_CONSTRAINTS = {name: name for name in GRAMMAR_FIELDS}
_CONSTRAINTS |= {f"guided_{name}": NESTED_NAMES[name] for name in ("json", "regex", "grammar", "choice")}
_PASSED_ON = [name for name in PARAMS if name not in (*_CONSTRAINTS, "max_tokens", "logprobs")]


class _RequestOptions(Sender):
    """Fields of `Request`. They are listed by hand, as it has others, such as paths, that a client must not choose."""

    timeout: Annotated[float | None, doc("Seconds, after which the reply holds what there is")] = None
    client_id: Annotated[int | Annotated[str, Meta(max_length=256)] | None, doc("Repeated in every chunk")] = None
    position_ids: list[int] | None = None
    input_token_extra_ids: list[int] | None = None
    prompt_embedding_table: list[list[float]] | None = None
    draft_tokens: list[int] | None = None
    draft_logits: list[list[float]] | None = None
    acceptance_threshold: float | None = None


if TYPE_CHECKING:
    _Params = _RequestOptions
else:  # adds the fields of `SamplingParams`, which are read through `given`
    _TYPES = PARAMS | {name: PARAMS[ours] for name, ours in _CONSTRAINTS.items()}
    _TYPES |= dict.fromkeys(TOKEN_LIMITS, Annotated[int, Meta(ge=-1, description="-1 is the rest of the context")])
    _TYPES["logit_bias"] = dict[int, float] | list[tuple[int, float | bool]]  # the second is llama.cpp's
    _Params = defstruct("_Params", [(n, kind | None, None) for n, kind in _TYPES.items()], bases=(_RequestOptions,))


class StreamOptions(Body):
    include_usage: Annotated[bool, doc("A last chunk has the usage")] = False
    continuous_usage_stats: Annotated[bool, doc("Every chunk has the usage so far")] = False

    hints: ClassVar = ("include_obfuscation",)


class PredictionPart(Struct):
    text: str


class Prediction(Body):
    """Text that the output is likely to repeat. Drafts come from it."""

    type: Literal["content"] = "content"
    content: str | list[PredictionPart] = ""

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class OpenAiBody(_Params):
    model: Annotated[str | None, doc("The model or one of its adapters")] = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    exclude_input_from_output: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1), doc("Keep a prompt's end; -1 is as much as fits")] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    format: Annotated[Json | Literal["json", "text", ""], doc("Ollama's response_format")] = ""
    options: Annotated[Json | None, doc("Ollama's place for any of these fields")] = None
    prediction: Prediction | None = None
    service_tier: str | None = None
    do_sample: Annotated[bool, doc("False is greedy")] = True
    use_beam_search: Annotated[bool | None, doc("As many beams as best_of or n")] = None
    repeat_last_n: Annotated[int, doc("llama.cpp's. A penalty here has no window")] = -1

    aliases: ClassVar = ALIASES
    hints: ClassVar = HINTS
    unsupported: ClassVar = UNSUPPORTED
    constraint_holders: ClassVar[tuple[str, ...]] = ("structured_outputs", "response_format")  # they have `constraints`

    @classmethod
    def rearrange(cls, values: Json) -> None:
        if isinstance(options := values.get("options"), dict):
            for name, value in options.items():
                put(values, name, value, f"options.{name[:MAX_NAME]}")
        if values.get("response_format") == {}:
            del values["response_format"]

    @classmethod
    def fields_set_by(cls, sent: Json) -> set[str]:
        """Our names for the fields of a body that has not been read, however it spells them."""
        options: Iterable[str] = sent["options"] if isinstance(sent.get("options"), dict) else ()
        return {"max_tokens" if name in TOKEN_LIMITS else cls.aliases.get(name, name) for name in (*sent, *options)}

    def __post_init__(self) -> None:
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens", "must be above 0, or -1 for as many as fit")
        for name, limit in self.given(TOKEN_LIMITS).items():
            if limit == 0 and name != "max_tokens":  # max_tokens=0 only scores the prompt
                raise RequestError(name, "must be above 0, or -1 for the rest of the context")

    @property
    def echoes(self) -> bool:
        return self.echo or not self.exclude_input_from_output

    def speaks_tgi(self, service: Service) -> bool:
        return self.model in _TGI_NAMES and self.model not in service.llm.list_loras()

    def to_call(
        self, service: Service, logprobs: int | None, decoder_prompt: str | list[int] | None = None, **defaults: Any
    ) -> Call:
        """A call that lacks only its prompt. The model's own defaults override `defaults`."""
        engine, lora = service.llm.info, service.find_lora(None if self.speaks_tgi(service) else self.model)
        fields = apply_defaults({**defaults, **service.llm.sampling_defaults(lora)}, self._sampling_fields())
        names = {}
        for source, name, value in self._constraints():
            fields[name], names[name] = value, source
        params = SamplingParams(**{"best_per_token": True, **fields, "logprobs": logprobs})
        params.exclude_input_from_output = True  # the reply does the echoing

        # llama.cpp's clients send `repeat_last_n` even when no penalty is on.
        penalizes = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        if penalizes and 0 <= self.repeat_last_n < engine.limits.max_model_len:
            raise RequestError("repeat_last_n", "is supported only as -1 with a penalty, which here has no window")
        # A harness that scores text by echoing it must fail here, not get an empty score.
        if engine.model.encoder and decoder_prompt is None and (self.echoes or params.prompt_logprobs is not None):
            raise RequestError(
                "echo" if self.echo else "exclude_input_from_output" if self.echoes else "prompt_logprobs",
                "needs a completion's decoder_prompt: an encoder-decoder neither continues nor scores its prompt",
            )
        request = Request(
            [],
            params,
            streaming=self.stream,
            lora=lora,
            decoder_prompt=decoder_prompt,
            prediction=(self.prediction and self.prediction.text) or None,
            **self.given(_RequestOptions.__annotations__),
        )
        return Call(service, request, self, names, self.truncate_prompt_tokens)

    def _sampling_fields(self) -> Json:
        params = self.given(_PASSED_ON)
        if limits := self.given(TOKEN_LIMITS).values():  # the smallest holds, and -1 overrides the default too
            params["max_tokens"] = min((limit for limit in limits if limit != -1), default=None)
        if (stops := params.pop("stop", "")) != "":  # "" counts as absent; [] clears the model's defaults
            params["stop"] = [stops] if isinstance(stops, str) else [stop for stop in stops if stop]
        if isinstance(pairs := params.get("logit_bias"), list):
            params["logit_bias"] = {id: -math.inf if bias is False else bias for id, bias in pairs}
        if not self.do_sample:
            params["temperature"] = 0
        if params.get("top_p") == 0:  # OpenAI allows it, and it leaves only the likeliest token
            params |= {"top_p": 1, "top_k": 1}
        if self.use_beam_search and params.setdefault("beam_width", params.get("best_of", params.get("n", 1))) == 1:
            params["temperature"] = 0  # a search with one beam is greedy
        if self.use_beam_search is False and params.setdefault("beam_width", 1) > 1:
            raise RequestError("use_beam_search", "is false, but beam_width is above 1")
        return params

    def _constraints(self) -> list[tuple[str, str, Any]]:
        """At most one: the body's field that asks for structured output, the field of `SamplingParams`, its value."""
        found = [(source, _CONSTRAINTS[source], value) for source, value in self.given(_CONSTRAINTS).items()]
        found = [each for each in found if each[1:] != ("grammar", "")]  # llama.cpp's way to say none
        if self.format not in ("text", ""):
            found.append(("format", "json_schema", ANY_OBJECT if self.format == "json" else self.format))
        for source, inner in self.given(self.constraint_holders).items():
            found += [(source, name, value) for name, value in inner.constraints()]
        if len(found) > 1:
            raise RequestError(found[1][0], f"cannot be combined with the {found[0][1]} in {found[0][0]}")
        return found


class ChoicesBody(OpenAiBody):
    """The body of a route whose reply has choices."""

    return_token_ids: Annotated[bool, doc("Adds prompt_token_ids, and token_ids to each choice")] = False
    return_tokens_as_token_ids: Annotated[bool, doc("Log-probs name a token as token_id:N")] = False
