"""The routes of a server with several models. Most find the model that a request names, and hand the request on."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import Message, Receive, Scope, Send

from headlong.api.threads import run_by_size
from headlong.server.body import Json
from headlong.server.errors import NotLoadedError
from headlong.server.limits import decode_body
from headlong.server.openai.models import describe_model
from headlong.server.openai.routes import UPLOADS
from headlong.server.pool import ModelPool, PooledModel
from headlong.server.service import LARGE_BODY
from headlong.server.tracing import current_trace
from headlong.types.errors import RequestError

# What clients send that know a server only by its URL, or that offer no way to choose.
_PLACEHOLDERS = ("tgi", "dummy", "whisper-1")


class _Parameters(msgspec.Struct):
    adapter_id: str | None = None


class _Choice(msgspec.Struct):
    model: str | None = None
    parameters: _Parameters | None = None  # TGI's


def create_router(pool: ModelPool, routes: Iterable[str]) -> APIRouter:
    """`routes` are those of a model, each as its method and path."""
    router = APIRouter()

    async def forward(request: Request) -> Response:
        body, is_audio = await request.body(), request.scope["path"] in UPLOADS
        if request.method != "POST":
            name = request.query_params.get("model")
        elif is_audio:
            name = await asyncio.to_thread(_name_in_form, request.headers.get("content-type"), body)
        elif len(body) < LARGE_BODY:
            name = _name_in_json(body, pool.state.options.max_nesting)
        else:
            name = await run_by_size(len(body), _name_in_json, body, pool.state.options.max_nesting)
        if name and (pool.knows(name) or name not in _PLACEHOLDERS):
            model = pool.find(name)
        else:
            model = next((each for each in pool.models if is_audio and each.is_speech), pool.models[0])
        return _Forwarded(pool, model, body)

    for method, path in map(str.split, routes):
        router.add_api_route(path, forward, methods=[method])
    return router


def list_cards(pool: ModelPool) -> list[Json]:
    return [
        card
        for each in pool.models
        for card in describe_model(each.listed.all_names, each.listed.adapters, each.listed.model, each.context)
    ]


class _Forwarded(Response):
    def __init__(self, pool: ModelPool, model: PooledModel, body: bytes) -> None:
        super().__init__()
        self._pool, self._model = pool, model
        self._unread: list[Message] = [{"type": "http.request", "body": body}]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_again() -> Message:
            return self._unread.pop() if self._unread else await receive()

        current_trace().model = self._model.name
        async with contextlib.AsyncExitStack() as stack:
            loaded = self._model.loaded
            if scope["method"] == "POST":
                loaded = await stack.enter_async_context(self._pool.use(self._model))
            elif loaded is None:  # a GET may need no key, so it loads nothing
                raise NotLoadedError(f"the model {self._model.name!r} is not loaded; a request for it loads it")
            await loaded.routes(dict(scope), receive_again, send)


class PoolMetrics(Collector):
    """The metrics of each loaded model under its name, and which are loaded."""

    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool

    def collect(self) -> Iterator[Metric]:
        label = ["model_name"]
        loaded = GaugeMetricFamily("headlong_model_loaded", "1 while a model is loaded.", labels=label)
        loads = CounterMetricFamily("headlong_model_loads", "How often a model has been loaded.", labels=label)
        for model in self._pool.models:
            loaded.add_metric([model.name], bool(model.loaded))
            loads.add_metric([model.name], model.num_loads)
        families: dict[str, Metric] = {}
        for service in self._pool.services:
            for own in service.registry.collect():
                family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type, own.unit))
                named = {"model_name": service.model_name}
                family.samples += [sample._replace(labels=named | sample.labels) for sample in own.samples]
        yield from (loaded, loads, *families.values())


def _name_in_json(body: bytes, max_nesting: int) -> str | None:
    """Skips over the other fields, which the model's own route reads."""
    try:
        choice = msgspec.json.decode(body, type=_Choice)
    except (ValueError, RecursionError):
        return _as_name(decode_body(body, max_nesting).get("model"))
    return (choice.parameters and choice.parameters.adapter_id) or choice.model


def _name_in_form(content_type: str | None, body: bytes) -> str | None:
    from headlong.server.openai.form import parse_form  # needs the audio extra

    return _as_name(parse_form(content_type, body).get("model"))


def _as_name(value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise RequestError("model", "must be a string")
    return value
