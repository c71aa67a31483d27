"""Whisper's sequential method: each window starts where the last complete segment of the one before it ended."""

import asyncio
import math
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from headlong.audio.listener import Listener
from headlong.audio.mel import Features, LogMel
from headlong.audio.recording import Recording
from headlong.audio.timestamps import split
from headlong.audio.vocabulary import Task

_FRAMES_PER_TICK = 2  # the encoder's stride
_MAX_TRUSTED_TEMPERATURE = 0.5  # text that needed more would lead the next window astray
_MARKERS = 4  # in a prompt, besides its history


@dataclass(frozen=True, kw_only=True)
class Segment:
    """As in OpenAI's API. The fields from `seek` on describe its whole window."""

    start: float
    end: float
    text: str
    tokens: list[int]
    seek: int  # in frames
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(kw_only=True)
class Transcriber:
    """Serves one recording."""

    listener: Listener
    mel: LogMel
    max_model_len: int
    task: Task
    temperature: float
    language: str | None  # if None, it becomes that of the first window with speech
    history: list[int]  # the caller's prompt, then what has been heard

    async def segments(self, recording: Recording) -> AsyncGenerator[Segment, None]:
        tick, position = _FRAMES_PER_TICK * self.mel.hop_length, 0  # in samples
        while (left := recording.length - position) >= tick:
            features = await asyncio.to_thread(self._features, recording, position)
            segments, advance = await self._hear(features, position, min(left, self.mel.window), tick)
            for segment in segments:
                yield segment
            position += advance

    def _features(self, recording: Recording, position: int) -> Features:
        return self.mel(recording.read(position, self.mel.window))

    async def _hear(self, features: Features, position: int, length: int, tick: int) -> tuple[list[Segment], int]:
        """Returns a window's segments, and the number of samples that they account for."""
        vocabulary = self.listener.vocabulary
        impression = await self.listener.sense(features)
        language = self.language or impression.language
        room = self.max_model_len // 2 - _MARKERS
        prompt = vocabulary.prompt(self.history[max(len(self.history) - room, 0) :], language, self.task)
        attempt = await self.listener.write(features, prompt, self.temperature, impression.no_speech_prob)
        if attempt is None:
            return [], length

        def seconds(ticks: int) -> float:
            return round((position + min(ticks * tick, length)) / self.mel.sampling_rate, 3)

        spans, advance = split(
            attempt.tokens, vocabulary.first_timestamp, math.ceil(length / tick), ended=attempt.ended
        )
        segments = [
            Segment(
                start=seconds(span.start),
                end=seconds(span.end),
                text=text,
                tokens=span.tokens,
                seek=position // self.mel.hop_length,
                temperature=attempt.temperature,
                avg_logprob=attempt.avg_logprob,
                compression_ratio=attempt.compression_ratio,
                no_speech_prob=impression.no_speech_prob,
            )
            for span in spans
            if (text := vocabulary.decode(span.tokens)).strip()
        ]
        if segments:
            self.language = language
        self.history += [token for segment in segments for token in segment.tokens]
        if attempt.temperature > _MAX_TRUSTED_TEMPERATURE:
            self.history = []
        return segments, advance * tick
