"""/v1/embeddings, /classify, /score and /rerank. Each text or pair is a request of its own to the engine."""

import base64
import dataclasses
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from headlong.api.pooling import ScoreBatch, best_label, require_pooler
from headlong.server.body import Json
from headlong.server.call import hiding_adapter_errors
from headlong.server.generation import Generation
from headlong.server.pooling.body import ClassifyBody, EmbeddingBody, PoolingBody, RerankBody, ScoreBody, Texts
from headlong.server.responses import LazyArray, respond_in_pieces
from headlong.server.schemas import JSON, Operation, shape
from headlong.server.service import Service
from headlong.server.tracing import current_trace
from headlong.types.errors import RequestError
from headlong.types.outputs import RequestOutput
from headlong.types.requests import Request

_SCORE, _RERANK = ("/score", "/v1/score"), ("/rerank", "/v1/rerank", "/v2/rerank")
PATHS = ("/v1/embeddings", "/classify", *_SCORE, *_RERANK)

_HEAD = {"id": str, "model": str, "usage": shape("PoolingUsage", {"prompt_tokens": int, "total_tokens": int})}


def _list_of(name: str, fields: Json) -> dict[str, Any]:
    item: Any = shape(name, {"index": int, **fields})
    return {JSON: shape(f"{name}s", {**_HEAD, "object": Literal["list"], "created": int, "data": list[item]})}


_EMBEDDINGS = _list_of("Embedding", {"object": Literal["embedding"], "embedding": list[float] | str})
_CLASSES = _list_of("Classification", {"label": str, "probs": list[float], "num_classes": int})
_SCORES = _list_of("Score", {"object": Literal["score"], "score": float})
_Ranked: Any = shape("Ranked", {"index": int, "relevance_score": float}, {"document": dict[Literal["text"], str]})
_RANKING = {JSON: shape("Ranking", {**_HEAD, "results": list[_Ranked]})}
OPERATIONS = {
    "POST /v1/embeddings": Operation("Embed texts", {JSON: EmbeddingBody}, _EMBEDDINGS),
    "POST /classify": Operation("Classify texts", {JSON: ClassifyBody}, _CLASSES),
    **{f"POST {path}": Operation("Score documents against queries", {JSON: ScoreBody}, _SCORES) for path in _SCORE},
    **{f"POST {path}": Operation("Rank documents for a query", {JSON: RerankBody}, _RANKING) for path in _RERANK},
}


def create_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/embeddings")
    async def embed(request: HttpRequest) -> Response:
        call = _PoolingCall(service, body := await service.read(request, EmbeddingBody.read), "embed")
        write: Callable[[list[float]], object] = _as_base64 if body.encoding_format == "base64" else list
        vectors = await call.pool(body.prompts())
        return await call.respond("embd", ({"object": "embedding", "embedding": write(each)} for each in vectors))

    @router.post("/classify")
    async def classify(request: HttpRequest) -> Response:
        call = _PoolingCall(service, body := await service.read(request, ClassifyBody.read), "classify")
        found = await call.pool(body.prompts())
        items = ({"label": best_label(call.pooler, each), "probs": each, "num_classes": len(each)} for each in found)
        return await call.respond("classify", items)

    async def score(request: HttpRequest) -> Response:
        call = _PoolingCall(service, body := await service.read(request, ScoreBody.read), "score")
        scores = await call.score("queries", body.queries, body.documents)
        return await call.respond("score", ({"object": "score", "score": each} for each in scores))

    async def rerank(request: HttpRequest) -> Response:
        call = _PoolingCall(service, body := await service.read(request, RerankBody.read), "score")
        scores = await call.score("query", body.query, texts := body.texts())
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
        results = (
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in best
        )
        return await respond_in_pieces(call.head("rerank") | {"results": LazyArray(results)})

    for paths, route in ((_SCORE, score), (_RERANK, rerank)):
        for path in paths:
            router.add_api_route(path, route, methods=["POST"])
    return router


class _PoolingCall:
    def __init__(self, service: Service, body: PoolingBody, task: str) -> None:
        trace, lora = current_trace(), service.find_lora(body.model)
        self.pooler = require_pooler(service.llm.info, task, service.model_name)
        self._service, self._num_tokens = service, 0
        self._like = Request(
            "",
            pooling=body.params(self.pooler),
            lora=lora,
            cache_salt=body.salts(trace.key_digest, 0),
            priority=body.engine_priority(allowed=service.options.scheduling_policy == "priority"),
            fairness_key=f"{id(trace)}-{trace.began}",
        )
        self._shared_size = len(body.instruction or "")  # of what is tokenized again with each text

    async def pool(self, prompts: Sequence[str | list[int]]) -> list[list[float]]:
        self._check_size("input", len(prompts), self._shared_size)
        requests = [dataclasses.replace(self._like, prompt=prompt) for prompt in prompts]
        outputs = await self._run(requests, lambda index: f"input[{index}]" if prompts[1:] else "input")
        return [output.pooled or [] for output in outputs]

    async def score(self, field: str, queries: Texts, documents: Texts) -> list[float]:
        """`field` is the body's name for the queries."""
        count = 1 if isinstance(documents, str) else len(documents)
        query = queries if isinstance(queries, str) else queries[0] if len(queries) == 1 else ""
        self._check_size("documents", count, self._shared_size + len(query))
        batch = ScoreBatch(self.pooler, queries, documents, self._like)
        first = len(batch.requests) - count  # an embedder's queries come before the documents
        joined = " with its query" * (not first)
        outputs = await self._run(batch.requests, lambda i: field if i < first else f"documents[{i - first}]{joined}")
        return [each.outputs.score for each in batch.read(outputs)]

    def head(self, prefix: str) -> Json:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._num_tokens)
        model = self._like.lora or self._service.model_name
        return {"id": f"{prefix}-{current_trace().id}", "model": model, "usage": usage}

    async def respond(self, prefix: str, items: Any) -> Response:
        data = LazyArray({"index": index} | item for index, item in enumerate(items))
        return await respond_in_pieces(
            self.head(prefix) | {"object": "list", "created": int(time.time()), "data": data}
        )

    def _check_size(self, field: str, count: int, shared_size: int) -> None:
        options = self._service.options
        if count > options.max_prompts:
            raise RequestError(field, f"lists {count} texts, and the limit is {options.max_prompts} (--max-prompts)")
        if count * shared_size > options.max_body_bytes:
            raise RequestError(
                field,
                f"lists {count} texts that each go with {shared_size} characters of query and instruction, and the "
                f"limit is {options.max_body_bytes} in all; send fewer at once",
            )

    async def _run(self, requests: list[Request], name_of: Callable[[int], str]) -> list[RequestOutput]:
        """`name_of` says where the body has a request's text."""
        try:
            with hiding_adapter_errors(self._like.lora):
                generation = await Generation.start(self._service.llm, requests, None)
        except RequestError as error:
            if error.field != "prompt":
                raise
            field, *words = name_of(error.position).split(" ", 1)
            raise type(error)(field, " ".join([*words, error.problem])) from None
        current_trace().queued = time.monotonic()
        await generation.collect()
        self._num_tokens = generation.usage.prompt
        return [generation.firsts[index] for index in range(len(requests))]


def _as_base64(values: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
