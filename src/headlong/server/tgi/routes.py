"""TGI's own routes, with those for SageMaker and Vertex AI. Those that it shares with OpenAI are in that package."""

import asyncio
import dataclasses
import re
from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response

from headlong.api.threads import run_by_size
from headlong.inputs.text.offsets import read_spans
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.server.body import Json
from headlong.server.call import naming_as_sent
from headlong.server.openai import shapes as openai
from headlong.server.openai.chat import ChatBody, chat, start_chat
from headlong.server.openai.completions import CompletionBody, complete
from headlong.server.responses import JsonResponse, LazyArray, encode, error_event, respond_in_blocks, respond_in_pieces
from headlong.server.schemas import EVENTS, JSON, Operation, either, events
from headlong.server.service import Service
from headlong.server.tgi import shapes
from headlong.server.tgi.body import ChatTokenizeBody, GenerateBody, TokenizeBody, VertexBody
from headlong.server.tgi.limits import TgiLimits
from headlong.server.tgi.reply import TgiReply, write_error
from headlong.server.tracing import current_trace
from headlong.types.errors import HeadlongError, RequestError
from headlong.types.messages import ModelInfo
from headlong.types.version import version

PAGES = ("/info",)

_TOKEN_EVENTS = events(shapes.TokenEvent, shapes.TgiError, ends_in_done=False)
_ANY_EVENT = shapes.TokenEvent, shapes.TgiError, openai.ChatChunk, openai.Completion, openai.OpenAiError
OPERATIONS = {
    "POST /generate": Operation("Continue a text", {JSON: GenerateBody}, {JSON: shapes.Generation}),
    "POST /generate_stream": Operation("The same, token by token", {JSON: GenerateBody}, {EVENTS: _TOKEN_EVENTS}),
    "POST /": Operation(
        "Continue a text as the Hub's pipelines do",
        {JSON: GenerateBody},
        {JSON: list[shapes.Generation], EVENTS: _TOKEN_EVENTS},
    ),
    "POST /invocations": Operation(
        "SageMaker's route, for a body of either protocol",
        {JSON: either(GenerateBody, ChatBody, CompletionBody)},
        {
            JSON: either(list[shapes.Generation], openai.Chat, openai.Completion),
            EVENTS: events(*_ANY_EVENT, ends_in_done=True),
        },
    ),
    "POST /vertex": Operation("Vertex AI's route, for several bodies", {JSON: VertexBody}, {JSON: shapes.Predictions}),
    "POST /chat_tokenize": Operation("Tokenize a conversation", {JSON: ChatTokenizeBody}, {JSON: shapes.ChatTokens}),
    "GET /info": Operation("The model and the limits", {}, {JSON: shapes.Info}),
}

_SNAPSHOT = re.compile(r"/models--[^/]+/snapshots/([0-9a-f]{40})\b")  # the Hub's cache names a folder by its commit
_SPANS_AT_ONCE = 4096


def create_router(service: Service) -> APIRouter:
    router, limits = APIRouter(), TgiLimits.of(service)

    async def answer(body: GenerateBody, *, in_list: bool = False) -> Response:
        try:
            service.admit()
            reply = await TgiReply.start(service, limits, body)
        except HeadlongError as error:
            if not body.stream:
                raise
            return Response(error_event(error, write_error), media_type=EVENTS)  # TGI's stream has the status 200
        return reply.stream() if body.stream else await reply.respond(in_list=in_list)

    async def answer_as_pipeline(body: GenerateBody) -> Response:
        """As the Hub's pipelines answer: in a list, and by default with the prompt if the output continues that."""
        if body.parameters.return_full_text is None:
            body.parameters.return_full_text = not limits.is_encoder_decoder
        return await answer(body, in_list=True)

    async def predict(body: GenerateBody | ChatBody) -> str:
        if isinstance(body, GenerateBody):
            return await (await TgiReply.start(service, limits, body)).text()
        reply, generation = await start_chat(service, body)
        return reply.choice(next(await generation.collect()))["message"]["content"] or ""

    @router.post("/")
    async def root(request: Request) -> Response:
        return await answer_as_pipeline(await service.read(request, GenerateBody.read))

    @router.post("/generate")
    @router.post("/generate_stream")
    async def generate(request: Request) -> Response:
        body = await service.read(request, GenerateBody.read)
        body.stream = request.scope["path"].endswith("_stream")  # clients send the field, but the route decides
        return await answer(body)

    @router.post("/invocations")
    async def invocations(request: Request) -> Response:
        if isinstance(body := await service.read(request, _read_invocation), GenerateBody):
            return await answer_as_pipeline(body)
        service.admit()
        return await (chat(service, body) if isinstance(body, ChatBody) else complete(service, body))

    @router.post("/vertex")
    async def vertex(request: Request) -> Response:
        service.admit()
        bodies = await service.read(request, lambda sent: VertexBody.read(sent).read_instances())
        num_samples = sum(body.parameters.best_of if isinstance(body, GenerateBody) else 1 for body in bodies)
        if num_samples > (limit := service.options.max_sequences):
            raise RequestError("instances", f"come to {num_samples} samples, and the limit is {limit}")
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(predict(body)) for body in bodies]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return await respond_in_pieces({"predictions": LazyArray((task.result() for task in tasks), batch=1)})

    @router.post("/chat_tokenize")
    async def chat_tokenize(request: Request) -> Response:
        body, llm = await service.read(request, ChatTokenizeBody.read, generates=False), service.llm
        size, lora = current_trace().body_size, body.model if body.model in llm.list_loras() else None
        with naming_as_sent(body.older_names):
            prompt = await run_by_size(size, llm.read_chat, body.messages, body.chat_options(), lora)
        spans = _spans(prompt.tokenizer, prompt.expanded_text, add_special_tokens=body.add_special_tokens)
        return await _respond_as_read({"tokenize_response": spans, "templated_text": prompt.expanded_text})

    @router.get("/info")
    async def info() -> Response:
        return JsonResponse(_describe(service) | dataclasses.asdict(limits))

    return router


async def tokenize(service: Service, body: TokenizeBody) -> Response:
    """TGI's form of /tokenize."""
    return await _respond_as_read(_spans(service.llm.get_tokenizer(), body.inputs, add_special_tokens=True))


def _read_invocation(sent: Json) -> GenerateBody | ChatBody | CompletionBody:
    if sent.get("inputs") is None and sent.get("messages") is not None:
        return ChatBody.read(sent)
    if sent.get("inputs") is None and sent.get("prompt") is not None:
        return CompletionBody.read(sent)
    return GenerateBody.read(sent)


def _spans(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> LazyArray:
    return LazyArray(read_spans(tokenizer, text, add_special_tokens=add_special_tokens), batch=_SPANS_AT_ONCE)


async def _respond_as_read(content: object) -> Response:
    """A text to tokenize may have any length, so the reply is sent as the text is read."""
    size, pieces = current_trace().body_size, iter(encode(content))

    async def blocks() -> AsyncGenerator[bytes, None]:
        while (piece := await run_by_size(size, next, pieces, None)) is not None:
            yield piece

    return await respond_in_blocks(blocks())


def _pipeline(model: ModelInfo) -> str:
    if model.encoder is None:
        return "text-generation"
    return "text2text-generation" if model.encoder.feature_shape is None else "automatic-speech-recognition"


def _describe(service: Service) -> Json:
    engine, snapshot = service.llm.info, _SNAPSHOT.search(service.llm.folder.as_posix())
    return {
        "model_id": service.model_name,
        "model_sha": snapshot and snapshot[1],
        "model_pipeline_tag": _pipeline(engine.model),
        "model_dtype": engine.weights_dtype,
        "model_device_type": engine.device,
        "router": "text-generation-router",  # by which clients recognise the protocol
        "version": version(),
        "sha": None,
        "docker_label": None,
        "validation_workers": 2,  # means nothing here, but typed clients require it
    }
