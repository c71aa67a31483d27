"""From an upload to its transcript, whole or streamed. Importing this needs the audio extra."""

import asyncio
import dataclasses
import functools
import math
from collections.abc import AsyncGenerator, Iterable
from pathlib import Path

from fastapi import Request as HttpRequest
from fastapi import Response
from fastapi.responses import PlainTextResponse

from headlong.inputs.audio.decoding import decode
from headlong.inputs.audio.mel import LogMel
from headlong.inputs.audio.samples import AudioRecording
from headlong.inputs.audio.subtitles import to_srt, to_vtt
from headlong.inputs.audio.transcriber import Segment, Transcriber
from headlong.inputs.audio.vocabulary import Task, WhisperVocabulary
from headlong.inputs.audio.window import WindowDecoder
from headlong.inputs.text.languages import LANGUAGES
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.server.call import Call
from headlong.server.openai.audio_form import AudioForm, Format
from headlong.server.openai.form import parse_form
from headlong.server.openai.reply import DONE, write_error
from headlong.server.responses import EventStream, JsonResponse, event
from headlong.server.service import Service
from headlong.types.errors import RequestError
from headlong.types.outputs import CompletionOutput
from headlong.types.requests import Request

_OPENAI_NAME = "whisper-1"  # many programs offer no way to send another


async def transcribe(service: Service, request: HttpRequest, task: Task) -> Response:
    llm = service.llm
    mel, vocabulary = await asyncio.to_thread(_load, llm.folder, llm.get_tokenizer(), llm.info.vocab_size)
    if task == "translate" and not vocabulary.languages:
        raise RequestError("model", "knows only English, so it cannot translate")
    sent = await asyncio.to_thread(parse_form, request.headers.get("content-type"), await request.body())
    form = await asyncio.to_thread(AudioForm.read, sent)
    model = None if form.model == _OPENAI_NAME and form.model not in llm.list_loras() else form.model
    service.find_lora(model)
    language = form.language and vocabulary.find_language(form.language)
    history = await asyncio.to_thread(vocabulary.encode, form.prompt)

    async def run(window: Request) -> CompletionOutput:
        window = dataclasses.replace(window, lora=service.find_lora(model))  # it may have been unloaded since
        generation = await Call(service, window, form).start()
        return next(await generation.collect()).completion

    recording = await AudioRecording.open(
        lambda: decode(form.file, mel.sampling_rate, service.options.max_audio_seconds, "file")
    )
    transcriber = Transcriber(
        decoder=WindowDecoder(vocabulary, run, form.seed),
        mel=mel,
        max_model_len=llm.info.limits.max_model_len,
        task=task,
        temperature=form.temperature,
        language=language,
        history=history,
    )
    segments = transcriber.segments(recording)
    if form.stream:  # waits for the first segment, so that a refusal by the engine can still set the HTTP status
        return EventStream(_events(await anext(segments, None), segments), segments.aclose, write_error, end=DONE)
    listed = [segment async for segment in segments]
    return _whole(form.response_format, transcriber, listed, recording.length / mel.sampling_rate)


@functools.lru_cache(maxsize=1)
def _load(folder: Path, tokenizer: Tokenizer, vocab_size: int) -> tuple[LogMel, WhisperVocabulary]:
    return LogMel.load(folder), WhisperVocabulary.load(folder, tokenizer, vocab_size)


def _whole(format: Format, transcriber: Transcriber, segments: list[Segment], seconds: float) -> Response:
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


async def _events(segment: Segment | None, rest: AsyncGenerator[Segment, None]) -> AsyncGenerator[bytes, None]:
    sent: list[Segment] = []
    while segment:
        text = segment.text.rstrip()
        yield event({"type": "transcript.text.delta", "delta": text if sent else text.lstrip()})
        sent.append(segment)
        segment = await anext(rest, None)
    yield event({"type": "transcript.text.done", "text": _text(sent)})


def _text(segments: Iterable[Segment]) -> str:
    return "".join(segment.text.rstrip() for segment in segments).lstrip()
