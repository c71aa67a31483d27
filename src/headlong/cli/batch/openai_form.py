"""Lines in the form of OpenAI's batch API. Each goes through the server's own routes, with no socket between."""

import asyncio
import functools
import secrets
from typing import Any

import msgspec

from headlong.api.async_llm import AsyncLLM
from headlong.cli.batch.fields import SOURCES
from headlong.cli.batch.records import Defaults, Record, clean_record
from headlong.cli.batch.results import Json, openai_fields
from headlong.types.errors import QueueFullError, RequestError

FIELDS = ("custom_id", "method", "url", "body")

_URLS = ("/v1/chat/completions", "/v1/completions")
_POOLING_URLS = ("/v1/embeddings", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")


def is_meant(record: Record) -> bool:
    """Whether a line is in OpenAI's form. One with its own prompt may have a `url` or a `body` as the user's data."""
    present = record.keys() & FIELDS
    return len(present) == len(FIELDS) or bool(present and record.keys().isdisjoint(SOURCES))


def count_prompts(record: Record) -> int:
    match record:
        case {"body": {"prompt": [str() | list(), *others]} | {"input": [str() | list(), *others]}}:
            return 1 + len(others)
        case {"url": url, "body": dict(body)} if url in _POOLING_URLS[2:]:  # an embedder also reads each query
            return max(1, sum(len(each) if isinstance(each, list) else isinstance(each, str) for each in body.values()))
    return 1


def refuse(record: Record, problem: str) -> Json:
    error = {"code": "invalid_request", "message": problem}
    return openai_fields(record.get("custom_id"), secrets.token_hex(16), error=error)


class OpenAiForm:
    def __init__(self, llm: AsyncLLM, defaults: Defaults) -> None:
        self._llm = llm
        self._defaults = defaults

    async def answer(self, record: Record) -> Json:
        _check_envelope(record)
        request_id = secrets.token_hex(16)
        status, body = await self._post(record["url"], self._fill_in(clean_record(record["body"])), request_id)
        if status == 429:
            raise QueueFullError(body["error"]["message"])
        response = {"status_code": status, "request_id": request_id, "body": body}
        return openai_fields(record["custom_id"], request_id, response=response)

    def _fill_in(self, body: Record) -> Record:
        """Adds the flags' values, except where the body sets the same field under any of its names."""
        from headlong.server.openai.body import OpenAiBody

        given = OpenAiBody.fields_set_by(body)
        flags = self._defaults.sampling | {"model": self._defaults.lora}
        return {name: value for name, value in flags.items() if name not in given} | body

    async def _post(self, path: str, body: Record, request_id: str) -> tuple[int, Json]:
        headers = [(b"content-type", b"application/json"), (b"x-request-id", request_id.encode())]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        received: asyncio.Queue[Json] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": msgspec.json.encode(body)})
        sent: asyncio.Queue[Json] = asyncio.Queue()
        await self._app(scope, received.get, sent.put)
        start, *pieces = (sent.get_nowait() for _ in range(sent.qsize()))
        return start["status"], msgspec.json.decode(b"".join(piece.get("body", b"") for piece in pieces))

    @functools.cached_property
    def _app(self) -> Any:
        from headlong.server.app import create_app  # slow to import, and most files do without it
        from headlong.server.options import ServerOptions
        from headlong.server.service import Service

        options = ServerOptions(scheduling_policy="priority")  # all lines have one owner
        return create_app(Service(self._llm, options, self._defaults.model))


def _check_envelope(record: Record) -> None:
    for name in record:
        if name not in FIELDS:
            raise RequestError(repr(name), f"is not a field of OpenAI's batch form, which has {', '.join(FIELDS)}")
    for name in FIELDS:
        if name not in record:
            raise RequestError(name, "is required")
    if record["method"] != "POST":
        raise RequestError("method", "must be POST")
    if record["url"] not in (urls := (*_URLS, *_POOLING_URLS)):
        raise RequestError("url", f"must be one of {', '.join(urls)}")
    if not isinstance(record["body"], dict):
        raise RequestError("body", "must be a JSON object")
    if record["body"].get("stream"):
        raise RequestError("stream", "is not supported in a batch")
