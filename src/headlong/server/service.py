"""What every protocol's routes share: the engine, the model names, the limits and the metrics."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastapi import Request as HttpRequest
from prometheus_client import CollectorRegistry

from headlong.api.async_llm import AsyncLLM
from headlong.api.threads import run_by_size
from headlong.inputs.text.fitting import context_length
from headlong.server.body import LARGE_BODY, Fields
from headlong.server.errors import GenerationError, UnknownModelError
from headlong.server.generation import Generation
from headlong.server.limits import ReadBack, check_prompt_ids, check_requests, fit_reply
from headlong.server.logs import RequestLog
from headlong.server.metrics import Metrics
from headlong.server.options import ServerOptions
from headlong.server.sender import Sender
from headlong.server.tracing import Observer, current_trace
from headlong.types.errors import RequestError
from headlong.types.requests import Request

logger = logging.getLogger(__name__)

_NOTHING = ReadBack()


class ServedModel(NamedTuple):
    name: str
    lora: str | None  # must be a registered name: the engine would read any other string as a path


class Service:
    def __init__(self, llm: AsyncLLM, options: ServerOptions, model_name: str) -> None:
        self.llm = llm
        self.options = options
        self.model_name = model_name
        self.registry = CollectorRegistry()
        metrics = Metrics(self.registry, llm.stats)
        self.observers: list[Observer] = [RequestLog(), metrics]
        llm.watch_steps(metrics.observe_step)

    @property
    def takes_audio(self) -> bool:
        encoder = self.llm.info.model.encoder
        return encoder is not None and encoder.feature_shape is not None

    def find_model(self, name: str | None) -> ServedModel:
        if name is None or name == self.model_name:
            return ServedModel(self.model_name, lora=None)
        if name in self.llm.list_loras():
            return ServedModel(name, lora=name)
        raise UnknownModelError(
            f"the model {name[:200]!r} is not served here; {self.model_name!r} is, and /v1/models lists all"
        )

    async def read(self, request: HttpRequest, *, generates: bool = True) -> Fields:
        current_trace().generates = generates
        if len(body := await request.body()) < LARGE_BODY:
            return Fields.parse(body, self.options.max_nesting)
        return await run_by_size(len(body), self._parse_large, body)

    async def start(
        self,
        requests: Sequence[Request],
        sender: Sender,
        *,
        read_back: ReadBack = _NOTHING,
        shared_prefix: int = 0,
    ) -> Generation:
        """Queues one call's requests, which differ only in their prompts. No route reaches the engine another way.

        `shared_prefix` is the number of tokens at a prompt's start that hold only a system prompt and tools.
        """
        trace, options, engine = current_trace(), self.options, self.llm.info
        check_requests(requests, options)
        continues = engine.model.encoder is None
        shortest = min(len(request.prompt) for request in requests) if continues else 0
        max_tokens = fit_reply(requests, read_back, max(engine.limits.max_model_len - shortest, 0), options)
        shared: dict[str, Any] = {
            "params": dataclasses.replace(requests[0].params, max_tokens=max_tokens),
            "cache_salt": sender.salts(
                trace.key_id, shared_prefix if options.share_system_prompts and continues else 0
            ),
            "priority": sender.engine_priority(allowed=options.scheduling_policy == "priority"),
            "fairness_key": f"{id(trace)}-{trace.began}",  # a caller may choose `trace.id`
        }
        requests = [dataclasses.replace(request, **shared) for request in requests]
        try:
            generation = await Generation.start(self.llm, requests)
        except RequestError as error:
            if not error.field.startswith("lora"):
                raise
            # Not the caller's fault, and the details name the server's files.
            logger.error("An adapter cannot be loaded: %s", error)
            raise GenerationError(
                f"the adapter {requests[0].lora!r} cannot be loaded; the server's log says why"
            ) from None
        trace.queued = time.monotonic()
        return generation

    def _parse_large(self, body: bytes) -> Fields:
        check_prompt_ids(body, context_length(self.llm.info))
        return Fields.parse(body, self.options.max_nesting)
