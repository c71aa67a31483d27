"""The fields that chat and completions share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from headlong.inputs.text.fitting import context_length, encode_prompt
from headlong.loader.generation import apply_defaults
from headlong.server.body import Fields, plain_fields
from headlong.server.generation import Generation
from headlong.server.limits import ReadBack, check_copies, entries_per_token
from headlong.server.openai.dialects import ALIASES, HINTS, TOKEN_LIMITS, UNSUPPORTED
from headlong.server.openai.structure import Constraint, take_constraint
from headlong.server.sender import Sender
from headlong.server.service import ServedModel, Service
from headlong.types.errors import RequestError
from headlong.types.messages import EngineInfo
from headlong.types.requests import Prompt, Request, SamplingParams

_TGI_NAMES = ("tgi", "dummy")  # the second is what huggingface_hub sends to a server that it knows only by its URL

PARAMS = {name: kind for name, kind in plain_fields(SamplingParams).items() if name not in UNSUPPORTED}
PARAMS["logit_bias"] = dict[int, float] | list[tuple[int, float | bool]]  # the second is llama.cpp's
# Listed by hand: a request can hold things, such as paths, that a remote caller must not choose.
REQUEST_OPTIONS: dict[str, Any] = {
    "timeout": float,
    "client_id": int | Annotated[str, Meta(max_length=256)],  # every chunk repeats it
    "position_ids": list[int],
    "input_token_extra_ids": list[int],
    "prompt_embedding_table": list[list[float]],
    "draft_tokens": list[int],
    "draft_logits": list[list[float]],
    "acceptance_threshold": float,
}


class PredictionPart(Struct):
    text: str


@dataclass(kw_only=True)
class Call:
    """Types are checked here. Ranges are left to the engine, which checks them at submit."""

    model: ServedModel
    speaks_tgi: bool
    params: dict[str, Any]
    constraint: Constraint | None
    request_options: dict[str, Any]
    sender: Sender
    keep_last: int | None  # tokens of a prompt; -1 is as many as fit
    echo: bool
    include_input: bool
    stream: bool
    include_usage: bool
    continuous_usage: bool
    names_tier: bool

    @classmethod
    def parse(
        cls, service: Service, fields: Fields, decoder_prompt: str | list[int] | None = None, **defaults: Any
    ) -> Self:
        """Consumes the rest of `fields`, so a route takes its own first. The model's defaults override `defaults`."""
        fields.lift("options")  # Ollama's
        fields.rename(ALIASES)
        name = fields.take("model", str)
        speaks_tgi = name in _TGI_NAMES and name not in service.llm.list_loras()
        model = service.find_model(None if speaks_tgi else name)
        constraint = take_constraint(fields)
        include_input = not fields.take("exclude_input_from_output", bool, True)
        stream = fields.take("stream", bool, False)
        stream_options = Fields(fields.take("stream_options", dict[str, Any], {}), "stream_options.")
        request_options = fields.take_each(REQUEST_OPTIONS)
        call = cls(
            model=model,
            speaks_tgi=speaks_tgi,
            params=_take_params(fields, {**defaults, **service.llm.sampling_defaults(model.lora)}),
            constraint=constraint,
            request_options=request_options
            | {"decoder_prompt": decoder_prompt, "prediction": _take_prediction(fields)},
            sender=Sender.take(fields),
            keep_last=fields.take("truncate_prompt_tokens", Annotated[int, Meta(ge=-1)]),
            echo=fields.take("echo", bool, False),
            include_input=include_input,
            stream=stream,
            include_usage=stream_options.take("include_usage", bool, False),
            continuous_usage=stream_options.take("continuous_usage_stats", bool, False),
            names_tier=fields.take("service_tier", str) is not None,
        )
        if call.keep_last == 0:
            raise RequestError("truncate_prompt_tokens", "must be above 0, or -1 for as many as fit")
        if service.llm.info.model.encoder is not None and decoder_prompt is None:
            call._refuse_reading_back()
        _check_penalty_window(fields, call.params, service.llm.info)
        stream_options.skip(["include_obfuscation"])
        stream_options.finish()
        fields.skip(HINTS)
        fields.finish(UNSUPPORTED)
        return call

    @property
    def choices_per_prompt(self) -> int:
        return int(self.params.get("n", 1))

    def fit(self, prompt: str | list[int], service: Service, *, add_special_tokens: bool) -> list[int]:
        """The tokens that truncation keeps. A text that cannot fit is refused here, and a list of ids at submit."""
        engine, keep_last = service.llm.info, self.keep_last
        if keep_last == -1:
            output = max(self.params.get("max_tokens") or 1, 1) if engine.model.encoder is None else 0
            keep_last = max(context_length(engine) - output, 1)
        if not isinstance(prompt, str):
            return prompt if keep_last is None else prompt[-keep_last:]
        if not prompt:
            return []
        tokenizer = service.llm.get_tokenizer(self.model.lora)
        return encode_prompt(tokenizer, prompt, engine, keep_last=keep_last, add_special_tokens=add_special_tokens)

    async def start(
        self, service: Service, prompts: Sequence[Prompt], *, read_back: ReadBack | None = None, shared_prefix: int = 0
    ) -> Generation:
        """By default the reply is a chat's: each choice may repeat the prompt's text, and its log-probs come once."""
        constraint = self.constraint
        settings = self.params | ({constraint.field: constraint.value} if constraint else {})
        if read_back is None:
            scores = entries_per_token(self.params.get("prompt_logprobs"))
            copies = self.choices_per_prompt * (self.echo or self.include_input)
            read_back = ReadBack("echo" if copies > scores else "prompt_logprobs", len(prompts[0]) * (scores + copies))
        params = SamplingParams(**settings)
        requests = [
            Request(prompt, params, streaming=self.stream, lora=self.model.lora, **self.request_options)
            for prompt in prompts
        ]
        try:
            check_copies(settings | self.request_options, len(prompts), service.options)
            return await service.start(requests, self.sender, read_back=read_back, shared_prefix=shared_prefix)
        except RequestError as error:
            if constraint and error.field == constraint.field:
                raise type(error)(constraint.source, error.problem) from None
            raise

    def _refuse_reading_back(self) -> None:
        """A harness that scores text by echoing it must fail here, not get an empty score."""
        asked = {
            "echo": self.echo,
            "exclude_input_from_output": self.include_input,
            "prompt_logprobs": "prompt_logprobs" in self.params,
        }
        for field in filter(asked.get, asked):
            raise RequestError(
                field, "needs a completion's decoder_prompt: an encoder-decoder neither continues nor scores its prompt"
            )


def _take_params(fields: Fields, defaults: Mapping[str, Any]) -> dict[str, Any]:
    params: dict[str, Any] = _take_max_tokens(fields) | fields.take_each(PARAMS)
    if params.get("seed") == -1:  # llama.cpp's way to ask for a random one
        del params["seed"]
    if -(2**63) <= params.get("seed", 0) < 0:  # OpenAI's seed is signed
        params["seed"] += 2**64
    if (stops := params.pop("stop", "")) != "":  # "" counts as absent; [] clears the model's defaults
        params["stop"] = [stops] if isinstance(stops, str) else [stop for stop in stops if stop]
    if isinstance(pairs := params.get("logit_bias"), list):
        params["logit_bias"] = {id: -math.inf if bias is False else bias for id, bias in pairs}
    if fields.take("do_sample", bool) is False:
        params["temperature"] = 0
    if params.get("top_p") == 0:  # OpenAI allows it, and it leaves only the likeliest token
        params |= {"top_p": 1, "top_k": 1}
    use_beams = fields.take("use_beam_search", bool)
    if use_beams and params.setdefault("beam_width", params.get("best_of", params.get("n", 1))) == 1:
        params["temperature"] = 0  # a search with one beam is greedy
    if use_beams is False and params.setdefault("beam_width", 1) > 1:
        raise RequestError("use_beam_search", "is false, but beam_width is above 1")
    return {"best_per_token": True, **apply_defaults(defaults, params)}


def _take_max_tokens(fields: Fields) -> dict[str, int | None]:
    """The smallest limit holds. -1 is the rest of the context, whatever the default."""
    given = fields.take_each(dict.fromkeys(TOKEN_LIMITS, int))
    for name, limit in given.items():
        if limit < -1 or (limit == 0 and name != "max_tokens"):  # max_tokens=0 only scores the prompt
            raise RequestError(name, f"must be above 0, or -1 for the rest of the context, not {limit}")
    return {"max_tokens": min((limit for limit in given.values() if limit != -1), default=None)} if given else {}


def _take_prediction(fields: Fields) -> str | None:
    if (given := fields.take("prediction", dict[str, Any])) is None:
        return None
    prediction = Fields(given, "prediction.")
    prediction.take("type", Literal["content"])
    content = prediction.take("content", str | list[PredictionPart], "")
    prediction.finish()
    return (content if isinstance(content, str) else "".join(part.text for part in content)) or None


def _check_penalty_window(fields: Fields, params: Mapping[str, Any], engine: EngineInfo) -> None:
    """Refuses `repeat_last_n` only if it matters: llama.cpp's clients send it even when no penalty is on."""
    window = fields.take("repeat_last_n", int, -1)
    penalizes = (
        params.get("repetition_penalty", 1) != 1 or params.get("presence_penalty") or params.get("frequency_penalty")
    )
    if penalizes and 0 <= window < engine.limits.max_model_len:
        raise RequestError("repeat_last_n", "is supported only as -1 with a penalty, which here has no window")
