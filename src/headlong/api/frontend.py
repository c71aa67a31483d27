"""The methods that `LLM`, `AsyncLLM` and `Executor` share."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from headlong.api import checks
from headlong.api.client import Client, ModelName
from headlong.api.metrics import Counter, Gauge, Vector, list_metrics
from headlong.api.params import priority_from_rank
from headlong.inputs.text.chat_prompt import ChatOptions
from headlong.inputs.text.conversation import Conversation
from headlong.inputs.text.fitting import context_length
from headlong.inputs.text.infill import Infill
from headlong.inputs.text.sources import require_text_input
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.errors import ModelError, RequestError
from headlong.types.messages import EngineInfo
from headlong.types.outputs import Stats
from headlong.types.requests import (
    AdapterSource,
    Folder,
    Prompt,
    Request,
    RequestOutputKind,
    SamplingParams,
    UnsetParams,
)

_CONTENT_FORMAT = "chat_template_content_format"


class Frontend(ABC):
    _client: Client

    @abstractmethod
    def __init__(self, model: ModelName, **options: Any) -> None: ...

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        """Takes `EngineArgs`, or any object whose attributes are `model` and engine options."""
        return cls(**vars(engine_args))

    @property
    def info(self) -> EngineInfo:
        """The device, precisions and limits that the engine settled on."""
        return self._client.info

    @property
    def folder(self) -> Path:
        """Where the model's files are."""
        return self._client.folder

    def stats(self) -> Stats:
        return self._client.stats

    def get_metrics(self) -> list[Counter | Gauge | Vector]:
        """The same, under the names that they have in vLLM."""
        return list_metrics(self.stats(), self._client.num_speculative_tokens)

    def get_tokenizer(self, lora: AdapterSource | None = None) -> Tokenizer:
        """For requests with this adapter: its folder's tokenizer and chat template, or else the model's."""
        if (tokenizer := self._client.adapters.text_config("lora", lora).tokenizer) is None:
            raise ModelError("this model has no tokenizer.json")
        return tokenizer

    def get_vocab_size(self, lora: AdapterSource | None = None) -> int:
        """For requests with this adapter, which may have added or removed tokens."""
        return self._client.adapters.vocab_size("lora", lora)

    def get_default_sampling_params(self, lora: AdapterSource | None = None, **fields: Any) -> SamplingParams:
        """Those of generation_config.json, which a request without any gets. Keywords change single fields."""
        return self._client.inputs.default_params(lora, fields)

    def sampling_defaults(self, lora: AdapterSource | None = None) -> Mapping[str, Any]:
        """Only the fields that generation_config.json sets."""
        return self._client.inputs.sampling_defaults(lora)

    def chat_request(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams | None = None,
        *,
        lora: AdapterSource | None = None,
        **options: Any,
    ) -> Request:
        """The request that the server would build for this chat. Keywords are its fields that shape the prompt."""
        return self._start_chat(messages, params, lora, options)[1]

    def infill_request(
        self, prefix: str, suffix: str, params: SamplingParams | None = None, *, lora: AdapterSource | None = None
    ) -> Request:
        """The request for the text between these two, in the model's fill-in-the-middle tokens."""
        for field, text in (("prefix", prefix), ("suffix", suffix)):
            if not isinstance(text, str):
                raise RequestError(field, f"must be a string, not {type(text).__name__}")
        infill = Infill(self.get_tokenizer(lora), "suffix")
        infill.add_stops(params := copy.copy(_checked(params)) or self.get_default_sampling_params(lora))
        return Request(infill.encode(prefix, suffix, context_length(self.info)), params, lora=lora)

    def _start_chat(
        self, messages: object, params: SamplingParams | None, lora: AdapterSource | None, options: Mapping[str, Any]
    ) -> tuple[Conversation, Request]:
        params, options = _checked(params), dict(options)
        template = options.pop("chat_template", None)
        # Text goes to a template as a string, and images as it takes them.
        checks.one_of(_CONTENT_FORMAT, options.pop(_CONTENT_FORMAT, "auto"), ("auto", "string", "openai"))
        conversation = self.read_chat(messages, ChatOptions(**options), lora, template)
        return conversation, conversation.request(params or self.get_default_sampling_params(lora), lora)

    def read_chat(
        self, messages: object, options: ChatOptions, lora: AdapterSource | None, template: str | None = None
    ) -> Conversation:
        require_text_input(model := self.info.model)
        tokenizer = self.get_tokenizer(lora)
        tokenizer = tokenizer if template is None else tokenizer.with_chat_template(template)
        options = options.with_defaults(self._client.template_defaults)
        conversation = Conversation(tokenizer, messages, options, context_length(self.info), self._client.inputs.images)
        if conversation.continued and model.encoder is not None:
            raise RequestError("messages", "cannot be continued by an encoder-decoder; use a prompt's decoder_prompt")
        return conversation

    def load_lora(self, name: str, path: Folder) -> None:
        """Registers a PEFT folder, in place of any other of that name. Open requests keep what they began with."""
        self._client.check_process()
        self._client.adapters.register("path", checks.text("name", name), path)

    def unload_lora(self, name: str) -> None:
        """Forgets a name. Open requests that use it still finish."""
        self._client.adapters.unregister(name)

    def list_loras(self, *, in_use: bool = False) -> list[str]:
        """The registered names; with `in_use`, those of open requests, the longest in use first."""
        return self._client.adapters.names_in_use() if in_use else list(self._client.adapters.names)

    def close(self) -> None:
        """Stops the engine and frees its memory. Open requests end with an error."""
        self._client.close()

    def shutdown(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def streamed_request(
    prompt: Prompt, params: SamplingParams | None, lora: AdapterSource | None, priority: int
) -> Request:
    """The request for a bare prompt. Unless `params` say otherwise, each update holds all of the output so far."""
    params = _checked(params) or UnsetParams()
    if params.output_kind is None:
        params = dataclasses.replace(params, output_kind=RequestOutputKind.CUMULATIVE)
    return Request(prompt, params, streaming=True, lora=lora, priority=priority_from_rank(priority))


def _checked(params: object) -> SamplingParams | None:
    if not isinstance(params, SamplingParams | None):
        raise RequestError("params", f"must be SamplingParams, not {type(params).__name__}")
    return params
