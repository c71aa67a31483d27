"""What every protocol's routes stand on: the engine, its names, the limits and the metrics."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from fastapi import Request as HttpRequest
from prometheus_client import CollectorRegistry

from headlong.api.async_llm import AsyncLLM
from headlong.server.body import Fields
from headlong.server.errors import GenerationError, UnknownModelError
from headlong.server.generation import Generation
from headlong.server.limits import check_requests
from headlong.server.logs import RequestLog
from headlong.server.metrics import Metrics
from headlong.server.options import ServerOptions
from headlong.server.tracing import Observer, current_trace
from headlong.types.errors import RequestError
from headlong.types.requests import Request

logger = logging.getLogger(__name__)

_LARGE_BODY = 2**16  # bytes; checking a larger one would hold up the event loop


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
        body, limit = await request.body(), self.options.max_nesting
        return (
            Fields.parse(body, limit) if len(body) < _LARGE_BODY else await asyncio.to_thread(Fields.parse, body, limit)
        )

    async def start(self, requests: Sequence[Request]) -> Generation:
        """Queues one call's requests, which differ only in their prompts."""
        check_requests(requests, self.options)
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
        current_trace().queued = time.monotonic()
        return generation
