"""The fields that chat and completions share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from headlong.server.body import Fields, plain_fields
from headlong.server.service import ServedModel
from headlong.types.errors import RequestError
from headlong.types.requests import Prompt, Request, SamplingParams

# Plain data, but no reply has a place for what they ask for.
_PYTHON_ONLY = {
    "apply_batched_logits_processor",
    "exclude_input_from_output",
    "prompt_logprobs",
    "return_context_logits",
    "return_generation_logits",
}
_PARAMS = {name: kind for name, kind in plain_fields(SamplingParams).items() if name not in _PYTHON_ONLY}
# Listed by hand: a request can hold things, such as paths, that a remote caller must not choose.
_REQUEST_OPTIONS = {"priority": float, "timeout": float}
_METADATA = {"user": str, "safety_identifier": str, "prompt_cache_key": str, "metadata": dict[str, Any]}

# What clients send by default for features that are not built.
_NEUTRAL: dict[str, Collection[Any]] = {
    "exclude_input_from_output": [True],
    "echo": [False],
    "suffix": [""],
    "response_format": [{"type": "text"}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "store": [False],
    "use_beam_search": [False],
}


@dataclass(frozen=True, kw_only=True)
class Call:
    """Types are checked here. Ranges are left to the engine, which checks them at submit."""

    model: ServedModel
    params: dict[str, Any]
    request_options: Mapping[str, Any]
    stream: bool
    include_usage: bool

    @classmethod
    def parse(cls, model: ServedModel, fields: Fields) -> Self:
        """Takes all that is left in `fields`, so a route takes its own first."""
        params = fields.take_each(_PARAMS)
        if -(2**63) <= params.get("seed", 0) < 0:  # OpenAI's seed is signed
            params["seed"] += 2**64
        request_options = fields.take_each(_REQUEST_OPTIONS)
        stream = fields.take("stream", bool, False)
        stream_options = Fields(fields.take("stream_options", dict[str, Any], {}), "stream_options.")
        include_usage = stream_options.take("include_usage", bool, False)
        if include_usage and not stream:
            raise RequestError("stream_options", "is allowed only when stream is true")
        stream_options.refuse_rest({"include_obfuscation": [False]})
        fields.take_each(_METADATA)
        fields.refuse_rest(_NEUTRAL)
        return cls(
            model=model, params=params, request_options=request_options, stream=stream, include_usage=include_usage
        )

    @property
    def choices_per_prompt(self) -> int:
        return int(self.params.get("n", 1))

    def request(self, prompt: Prompt) -> Request:
        params = SamplingParams(**self.params)
        return Request(prompt, params, streaming=self.stream, lora=self.model.lora, **self.request_options)
