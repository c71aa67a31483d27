"""TGI's own routes. Those that it shares with OpenAI are served by that package."""

import dataclasses
import re

from fastapi import APIRouter, Request, Response

from headlong.server.admission import ConcurrencyLimit
from headlong.server.body import Fields, Json
from headlong.server.openai.chat import start_chat
from headlong.server.openai.completions import start_completion
from headlong.server.pieces import LazyArray
from headlong.server.responses import EventStream, JsonResponse, respond_in_pieces
from headlong.server.service import Service
from headlong.server.tgi.call import TgiCall
from headlong.server.tgi.limits import TgiLimits
from headlong.server.tgi.reply import TgiReply, error_event
from headlong.server.tgi.tokenizing import tokenize_chat, tokenize_inputs
from headlong.server.tgi.vertex import predict
from headlong.types.errors import HeadlongError
from headlong.types.messages import ModelInfo
from headlong.types.version import version

PAGES = ("/info",)

_SNAPSHOT = re.compile(r"/models--[^/]+/snapshots/([0-9a-f]{40})\b")  # the Hub's cache names a folder by its commit


def create_router(service: Service, admission: ConcurrencyLimit) -> APIRouter:
    router, limits = APIRouter(), TgiLimits.of(service)

    async def start(call: TgiCall) -> TgiReply:
        admission.admit()
        return await TgiReply.start(service, limits, call)

    async def stream(call: TgiCall) -> Response:
        try:
            return (await start(call)).stream()
        except HeadlongError as error:
            return Response(error_event(error), media_type=EventStream.media_type)

    async def generate_either(fields: Fields) -> Response:
        """As the Hub's pipelines answer: in a list, and by default with the prompt if the output continues that."""
        streams = fields.take("stream", bool, False)
        call = TgiCall.parse(fields, stream=streams, return_full_text=not limits.is_encoder_decoder)
        if call.stream:
            return await stream(call)
        return await (await start(call)).respond(in_list=True)

    @router.post("/")
    async def root(request: Request) -> Response:
        return await generate_either(await service.read(request))

    @router.post("/generate")
    async def generate(request: Request) -> Response:
        reply = await start(TgiCall.parse(await service.read(request)))
        return await reply.respond()

    @router.post("/generate_stream")
    async def generate_stream(request: Request) -> Response:
        return await stream(TgiCall.parse(await service.read(request), stream=True))

    @router.post("/invocations")
    async def invocations(request: Request) -> Response:
        fields = await service.read(request)
        if "inputs" in fields or not ("messages" in fields or "prompt" in fields):
            return await generate_either(fields)
        admission.admit()
        reply = await (start_chat if "messages" in fields else start_completion)(service, fields)
        return await reply.respond()

    @router.post("/vertex")
    async def vertex(request: Request) -> Response:
        admission.admit()
        predictions = await predict(service, limits, await service.read(request))
        return await respond_in_pieces({"predictions": LazyArray(predictions, batch=1)})

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await tokenize_inputs(service, await service.read(request, generates=False))

    @router.post("/chat_tokenize")
    async def chat_tokenize(request: Request) -> Response:
        return await tokenize_chat(service, await service.read(request, generates=False))

    @router.get("/info")
    async def info() -> Response:
        return JsonResponse(_describe(service) | dataclasses.asdict(limits))

    return router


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
