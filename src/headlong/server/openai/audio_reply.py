"""A transcript in each of OpenAI's formats, whole or streamed."""

import math
from collections.abc import AsyncGenerator, Iterable

from fastapi import Response
from fastapi.responses import PlainTextResponse

from headlong.inputs.audio.subtitles import to_srt, to_vtt
from headlong.inputs.audio.transcriber import Segment, Transcriber
from headlong.inputs.text.languages import LANGUAGES
from headlong.server.openai.audio_call import Format
from headlong.server.openai.errors import describe
from headlong.server.responses import EventStream, JsonResponse, event
from headlong.server.tracing import current_trace
from headlong.types.errors import HeadlongError


def whole(format: Format, transcriber: Transcriber, segments: list[Segment], seconds: float) -> Response:
    body = {"text": _text(segments), "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    match format:
        case "text":
            return PlainTextResponse(f"{body['text']}\n")
        case "srt":
            return PlainTextResponse(to_srt(segments))
        case "vtt":
            return PlainTextResponse(to_vtt(segments))
        case "json":
            return JsonResponse(body)
        case "verbose_json":
            language = transcriber.language if transcriber.task == "transcribe" else None
            details = {
                "task": transcriber.task,
                "language": LANGUAGES[language or "en"],
                "duration": round(seconds, 3),
                "segments": [{"id": id, **vars(segment)} for id, segment in enumerate(segments)],
            }
            return JsonResponse(body | details)


async def streamed(segments: AsyncGenerator[Segment, None]) -> Response:
    """Waits for the first segment, so that a refusal by the engine can still set the HTTP status."""
    return EventStream(_events(await anext(segments, None), segments), release=segments.aclose)


async def _events(segment: Segment | None, rest: AsyncGenerator[Segment, None]) -> AsyncGenerator[bytes, None]:
    sent: list[Segment] = []
    try:
        while segment:
            text = segment.text.rstrip()
            yield event({"type": "transcript.text.delta", "delta": text if sent else text.lstrip()})
            sent.append(segment)
            segment = await anext(rest, None)
        yield event({"type": "transcript.text.done", "text": _text(sent)})
    except HeadlongError as error:  # the status has been sent
        current_trace().error = error
        _, body = describe(error)
        yield event(body)
    yield b"data: [DONE]\n\n"


def _text(segments: Iterable[Segment]) -> str:
    return "".join(segment.text.rstrip() for segment in segments).lstrip()
