"""The fields that chat and completions share."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from headlong.models.generation import read_sampling_defaults
from headlong.server.body import Fields, plain_fields
from headlong.server.generation import Generation
from headlong.server.openai.structure import Constraint, take_constraint
from headlong.server.service import ServedModel, Service
from headlong.text.sources import truncate_source
from headlong.text.tokenizer import Tokenizer
from headlong.types.errors import RequestError
from headlong.types.messages import EngineInfo
from headlong.types.requests import Prompt, Request, SamplingParams

_TGI_NAMES = ("tgi", "dummy")  # the second is what huggingface_hub sends to a server that it knows only by its URL

# Plain data, but they need a callable in the server's process, or ask for a whole row of numbers a token.
_PYTHON_ONLY = {
    "apply_batched_logits_processor",
    "return_context_logits",
    "return_generation_logits",
    "return_encoder_output",
}
PARAMS = {name: kind for name, kind in plain_fields(SamplingParams).items() if name not in _PYTHON_ONLY}
# Listed by hand: a request can hold things, such as paths, that a remote caller must not choose.
REQUEST_OPTIONS: dict[str, Any] = {
    "priority": float,
    "timeout": float,
    "client_id": int | Annotated[str, Meta(max_length=256)],  # every chunk repeats it
    "position_ids": list[int],
    "input_token_extra_ids": list[int],
    "prompt_embedding_table": list[list[float]],
    "draft_tokens": list[int],
    "draft_logits": list[list[float]],
    "acceptance_threshold": float,
}
METADATA = {"user": str, "safety_identifier": str, "prompt_cache_key": str, "metadata": dict[str, Any]}
_FOR_SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p", "typical_p")

# What clients send by default for features that a route does not have.
NEUTRAL: dict[str, Collection[Any]] = {
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "prompt_cache_retention": ["in_memory"],
    "store": [False],
    "verbosity": ["medium"],
}

_read_defaults = functools.cache(read_sampling_defaults)


def sampling_defaults(service: Service) -> Mapping[str, Any]:
    return _read_defaults(service.llm.folder)


@dataclass(kw_only=True)
class Call:
    """Types are checked here. Ranges are left to the engine, which checks them at submit."""

    model: ServedModel
    speaks_tgi: bool
    params: dict[str, Any]
    constraint: Constraint | None
    request_options: Mapping[str, Any]
    keep_last: int | None  # tokens of a prompt; -1 is as many as fit
    echo: bool
    include_input: bool
    stream: bool
    include_usage: bool
    continuous_usage: bool
    names_tier: bool

    @classmethod
    def parse(cls, service: Service, fields: Fields, decoder_prompt: str | list[int] | None = None) -> Self:
        """Takes all that is left in `fields`, so a route takes its own first."""
        name = fields.take("model", str)
        speaks_tgi = name in _TGI_NAMES and name not in service.llm.list_loras()
        constraint = take_constraint(fields)
        include_input = not fields.take("exclude_input_from_output", bool, True)
        stream = fields.take("stream", bool, False)
        stream_options = Fields(fields.take("stream_options", dict[str, Any], {}), "stream_options.")
        call = cls(
            model=service.find_model(None if speaks_tgi else name),
            speaks_tgi=speaks_tgi,
            params=_take_params(fields, sampling_defaults(service)),
            constraint=constraint,
            request_options=fields.take_each(REQUEST_OPTIONS) | {"decoder_prompt": decoder_prompt},
            keep_last=fields.take("truncate_prompt_tokens", Annotated[int, Meta(ge=-1)]),
            echo=fields.take("echo", bool, False),
            include_input=include_input,
            stream=stream,
            include_usage=stream_options.take("include_usage", bool, False),
            continuous_usage=stream_options.take("continuous_usage_stats", bool, False),
            names_tier=fields.take("service_tier", Literal["auto", "default"]) is not None,
        )
        if call.keep_last == 0:
            raise RequestError("truncate_prompt_tokens", "must be above 0, or -1 for as many as fit")
        if (call.include_usage or call.continuous_usage) and not stream:
            raise RequestError("stream_options", "is allowed only when stream is true")
        if service.llm.info.model.encoder is not None and decoder_prompt is None:
            call._refuse_reading_back()
        stream_options.refuse_rest({"include_obfuscation": [False]})
        fields.take_each(METADATA)
        fields.refuse_rest(NEUTRAL)
        return call

    @property
    def choices_per_prompt(self) -> int:
        return int(self.params.get("n", 1))

    def truncate(self, tokens: list[int], engine: EngineInfo, tokenizer: Tokenizer | None) -> list[int]:
        """`tokenizer` is the one that made the tokens, unless the caller did."""
        if self.keep_last is None:
            return tokens
        if engine.model.encoder is None:
            fits = max(engine.limits.max_model_len - max(self.params.get("max_tokens", 1), 1), 1)
            return tokens[-(fits if self.keep_last == -1 else self.keep_last) :]
        length = engine.limits.max_source_len if self.keep_last == -1 else self.keep_last
        return truncate_source(tokenizer, tokens, length) if tokenizer else tokens[-length:]

    async def start(self, service: Service, prompts: Sequence[Prompt]) -> Generation:
        constraint = self.constraint
        params = SamplingParams(**self.params | ({constraint.field: constraint.value} if constraint else {}))
        requests = [
            Request(prompt, params, streaming=self.stream, lora=self.model.lora, **self.request_options)
            for prompt in prompts
        ]
        try:
            return await service.start(requests)
        except RequestError as error:
            if constraint and error.field == constraint.field:
                raise RequestError(constraint.source, error.problem) from None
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
    params = fields.take_each(PARAMS)
    if -(2**63) <= params.get("seed", 0) < 0:  # OpenAI's seed is signed
        params["seed"] += 2**64
    if params.get("top_p") == 0:  # OpenAI allows it, and it leaves only the likeliest token
        params |= {"top_p": 1, "top_k": 1}
    use_beams = fields.take("use_beam_search", bool)
    if use_beams and params.setdefault("beam_width", params.get("best_of", params.get("n", 1))) == 1:
        params["temperature"] = 0  # a search with one beam is greedy
    if params.get("beam_width", 1) > 1:
        if use_beams is False:
            raise RequestError("use_beam_search", "is false, but beam_width is above 1")
        defaults = {name: value for name, value in defaults.items() if name not in _FOR_SAMPLING_ONLY}
    return {"best_per_token": True, **defaults, **params}
