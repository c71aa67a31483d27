"""From an upload to its transcript. Importing this needs the audio extra."""

import asyncio
import contextlib
import dataclasses
import functools
from pathlib import Path

from fastapi import Request as HttpRequest
from fastapi import Response

from headlong.inputs.audio.decoding import decode
from headlong.inputs.audio.listener import Listener
from headlong.inputs.audio.mel import LogMel
from headlong.inputs.audio.recording import AudioRecording
from headlong.inputs.audio.transcriber import Transcriber
from headlong.inputs.audio.vocabulary import Task, WhisperVocabulary
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.server.openai import audio_reply
from headlong.server.openai.audio_call import AudioCall
from headlong.server.openai.form import parse_form
from headlong.server.service import Service
from headlong.types.errors import RequestError
from headlong.types.outputs import CompletionOutput
from headlong.types.requests import Request


async def transcribe(service: Service, request: HttpRequest, task: Task) -> Response:
    llm = service.llm
    mel, vocabulary = await asyncio.to_thread(_load, llm.folder, llm.get_tokenizer(), llm.info.vocab_size)
    if task == "translate" and not vocabulary.languages:
        raise RequestError("model", "knows only English, so it cannot translate")
    fields = await asyncio.to_thread(parse_form, request.headers.get("content-type"), await request.body())
    call = await asyncio.to_thread(AudioCall.parse, service, vocabulary, fields)
    recording = await AudioRecording.open(
        lambda: decode(call.file, mel.sampling_rate, service.options.max_audio_seconds, "file")
    )
    transcriber = Transcriber(
        listener=Listener(vocabulary, functools.partial(_run, service, call), call.seed),
        mel=mel,
        max_model_len=llm.info.limits.max_model_len,
        task=task,
        temperature=call.temperature,
        language=call.language,
        history=list(call.prompt),
    )
    if call.stream:
        return await audio_reply.streamed(transcriber.segments(recording))
    segments = [segment async for segment in transcriber.segments(recording)]
    return audio_reply.whole(call.format, transcriber, segments, recording.length / mel.sampling_rate)


@functools.lru_cache(maxsize=1)
def _load(folder: Path, tokenizer: Tokenizer, vocab_size: int) -> tuple[LogMel, WhisperVocabulary]:
    return LogMel.load(folder), WhisperVocabulary.load(folder, tokenizer, vocab_size)


async def _run(service: Service, call: AudioCall, request: Request) -> CompletionOutput:
    lora = service.find_model(call.model.name).lora  # it may have been unloaded since
    request = dataclasses.replace(request, lora=lora)
    async with contextlib.aclosing(await service.start([request], call.sender)) as generation:
        _, output = await anext(generation)
    return output.outputs[0]
