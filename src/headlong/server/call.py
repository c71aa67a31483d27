"""What every protocol translates its body into. No route reaches the engine another way."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headlong.inputs.text.chat_prompt import ChatOptions
from headlong.inputs.text.conversation import Conversation
from headlong.inputs.text.fitting import count_kept, encode_prompt
from headlong.inputs.text.infill import Infill
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.server.body import Json
from headlong.server.errors import GenerationError
from headlong.server.generation import Generation
from headlong.server.limits import ReadBack, check_request, fit_reply
from headlong.server.sender import Sender
from headlong.server.service import Service
from headlong.server.tracing import current_trace
from headlong.types.errors import RequestError
from headlong.types.requests import GRAMMAR_FIELDS, Prompt, Request

logger = logging.getLogger(__name__)

_NOTHING = ReadBack()


@dataclass
class Call:
    service: Service
    request: Request
    """Its `lora` must be a registered name: the engine would read any other string as a path."""
    sender: Sender
    names: dict[str, str] = field(default_factory=dict)
    """For errors: what the client calls a field of ours, and then any words that go before the problem."""
    keep_last: int | None = None
    """How many of a prompt's last tokens truncation keeps; -1 is as many as fit."""
    conversation: Conversation | None = None
    shared_prefix: int = 0
    """How many tokens at the prompt's start, which hold only a system prompt and tools, users may share."""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.service.llm.get_tokenizer(self.request.lora)

    @property
    def num_kept(self) -> int | None:
        """The most tokens that truncation keeps, if there is any."""
        return self.keep_last and count_kept(self.keep_last, self.request.params.max_tokens or 1, self.service.llm.info)

    def fit(self, prompt: str | list[int], *, add_special_tokens: bool) -> list[int]:
        """The tokens that truncation keeps. A text that cannot fit is refused here, and a list of ids at submit."""
        engine, keep_last = self.service.llm.info, self.num_kept
        if not isinstance(prompt, str):
            return prompt if keep_last is None else prompt[-keep_last:]
        if not prompt:
            return []
        with naming_as_sent(self.names):
            return encode_prompt(
                self.tokenizer, prompt, engine, keep_last=keep_last, add_special_tokens=add_special_tokens
            )

    def set_chat(self, messages: object, options: ChatOptions, *, add_special_tokens: bool = False) -> list[int]:
        """Makes the request answer a chat, and returns its prompt. This may be slow, so it belongs in a thread."""
        names, params = self.names, self.request.params
        listed = names.get("messages", "messages")
        names |= {"prompt": f"{listed} make a prompt that", "answer_prefix": f"{listed} end in an answer that"}
        with naming_as_sent(self.names):
            self.conversation = chat = self.service.llm.read_chat(messages, options, self.request.lora)
            self.request = chat.apply(self.request)
        # One grammar now holds the tools and the structured output, so its errors go to whichever asked for it.
        asked = [name for name in GRAMMAR_FIELDS if getattr(params, name) is not None and not chat.tools.required]
        source = asked[0] if asked else "tools"
        names["grammar"] = names.get(source, source)
        if chat.media and self.keep_last is not None:
            raise RequestError("truncate_prompt_tokens", "cannot be combined with images, which it might cut")
        self.request.prompt = prompt = self.fit(chat.expanded_text, add_special_tokens=add_special_tokens)
        if self.service.options.share_system_prompts and self.service.llm.info.model.encoder is None:
            self.shared_prefix = chat.count_shared_tokens(prompt)
        return prompt

    def set_infill(self, field: str) -> Infill:
        """Makes the request end where a middle does, and returns what writes its prompt. `field` asks for it."""
        infill = Infill(self.tokenizer, field)
        infill.add_stops(self.request.params)
        return infill

    def list_tools(self, by_path: Mapping[str, Json]) -> list[Json]:
        """For `ChatOptions`. An error in one then names its place in the body, which may have listed others too."""
        self.names |= {f"tools[{index}]": path for index, path in enumerate(by_path)}
        return list(by_path.values())

    def count_chat(self, messages: object, options: ChatOptions) -> int:
        """The tokens of the prompt that `set_chat` would make, even if they would not fit."""
        with naming_as_sent(self.names):
            text = self.service.llm.read_chat(messages, options, self.request.lora).expanded_text
            return len(self.tokenizer.encode(text, add_special_tokens=False, field="messages"))

    async def start(self, read_back: ReadBack = _NOTHING, prompts: Sequence[Prompt] = ()) -> Generation:
        """Checks the server's limits, and queues the request: once for each of `prompts`, if there are any."""
        trace, options, llm, request = current_trace(), self.service.options, self.service.llm, self.request
        prompts = prompts or [request.prompt]
        shortest = min(map(len, prompts)) if llm.info.model.encoder is None else 0
        with naming_as_sent(self.names), hiding_adapter_errors(request.lora):
            check_request(request, len(prompts), options)
            room = max(llm.info.limits.max_model_len - shortest, 0)
            max_tokens = fit_reply(request.params, len(prompts), read_back, room, options.max_reply_tokens)
            shared: dict[str, Any] = {
                "params": dataclasses.replace(request.params, max_tokens=max_tokens),
                "cache_salt": self.sender.salts(trace.key_digest, self.shared_prefix),
                "priority": self.sender.engine_priority(allowed=options.scheduling_policy == "priority"),
                "fairness_key": f"{id(trace)}-{trace.began}",  # a caller may choose `trace.id`
            }
            requests = [dataclasses.replace(request, prompt=prompt, **shared) for prompt in prompts]
            generation = await Generation.start(llm, requests, self.conversation)
        trace.queued = time.monotonic()
        return generation


@contextlib.contextmanager
def hiding_adapter_errors(lora: object) -> Iterator[None]:
    """They are not the caller's fault, and their details name the server's files."""
    try:
        yield
    except RequestError as error:
        if not error.field.startswith("lora"):
            raise
        logger.error("An adapter cannot be loaded: %s", error)
        problem = f"the adapter {lora!r} cannot be loaded; the server's log says why"
        raise GenerationError(problem) from None


@contextlib.contextmanager
def naming_as_sent(names: Mapping[str, str]) -> Iterator[None]:
    """Makes an error name the field that the client sent, in place of the one that was made from it."""
    try:
        yield
    except RequestError as error:
        item = "".join(error.field.partition("]")[:2])  # one of a list may have a name of its own
        if (name := item if item in names else item.partition("[")[0]) not in names:
            raise
        sent, *words = names[name].split(" ", 1)
        raise type(error)(sent + error.field[len(name) :], " ".join([*words, error.problem])) from None
