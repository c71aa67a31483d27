"""Runs Whisper on one window of audio: language detection, and decoding with temperature fallback."""

import math
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from headlong.inputs.audio.mel import Features
from headlong.inputs.audio.vocabulary import WhisperVocabulary
from headlong.types.outputs import CompletionOutput
from headlong.types.requests import Request, SamplingParams
from headlong.types.sampling import MAX_LOGPROBS

# Whisper's own thresholds.
_FALLBACK_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MAX_COMPRESSION_RATIO = 2.4
_MIN_AVG_LOGPROB = -1.0
_MAX_NO_SPEECH_PROB = 0.6

_DECISIVE_BIAS = 1000.0


class Impression(NamedTuple):
    language: str
    no_speech_prob: float

    @property
    def doubts_speech(self) -> bool:
        return self.no_speech_prob > _MAX_NO_SPEECH_PROB


class Attempt(NamedTuple):
    tokens: list[int]  # without the end marker
    ended: bool  # by itself, and not for lack of room
    closed: bool  # with a timestamp
    temperature: float
    avg_logprob: float
    compression_ratio: float

    @property
    def repeats(self) -> bool:
        return self.compression_ratio > _MAX_COMPRESSION_RATIO

    @property
    def loops(self) -> bool:
        """Whether the model is in a repetition loop. If the speaker repeats, it still finishes its segments."""
        return self.repeats and not (self.ended and self.closed)

    @property
    def is_unsure(self) -> bool:
        return self.avg_logprob < _MIN_AVG_LOGPROB

    @property
    def is_poor(self) -> bool:
        return self.repeats or self.is_unsure


@dataclass(frozen=True)
class Listener:
    """Sends several requests with the same features, which the engine encodes only once."""

    vocabulary: WhisperVocabulary
    run: Callable[[Request], Awaitable[CompletionOutput]]
    seed: int | None = None  # for a temperature that the caller sets

    async def sense(self, features: Features) -> Impression:
        """The token after the start marker tells both the language and whether anyone speaks."""
        codes = {token: code for code, token in self.vocabulary.languages.items()}
        bias = dict.fromkeys(codes, _DECISIVE_BIAS)
        params = SamplingParams(max_tokens=1, temperature=0, logit_bias=bias, logprobs=MAX_LOGPROBS)
        output = await self.run(Request([self.vocabulary.start], params, encoder_features=features))
        assert output.logprobs is not None
        no_speech = output.logprobs[0].get(self.vocabulary.no_speech)
        return Impression(codes.get(output.token_ids[0], "en"), math.exp(no_speech.logprob) if no_speech else 0.0)

    async def write(
        self, features: Features, prompt: list[int], temperature: float, impression: Impression
    ) -> Attempt | None:
        """Returns None for silence. From temperature 0, it retries at higher temperatures while the text is poor."""
        attempts: list[Attempt] = []
        for each in [temperature] if temperature else _FALLBACK_TEMPERATURES:
            # With a seed, temperature 0 gives the same answer every time even if it has to rise.
            attempt = await self._attempt(features, prompt, each, seed=self.seed if temperature else 0)
            if not attempt.is_poor:
                return attempt
            if not attempts and impression.doubts_speech and (attempt.is_unsure or attempt.loops):
                return None
            attempts.append(attempt)
        return max(attempts, key=lambda attempt: (not attempt.loops, attempt.avg_logprob))

    async def recheck(self, features: Features, prompt: list[int], impression: Impression) -> Attempt | None:
        """Retries audio that the model skipped. Most of that is not speech, so any doubt gives None."""
        if impression.doubts_speech:
            return None
        attempt = await self._attempt(features, prompt, 0, seed=0)
        return None if attempt.is_poor else attempt

    async def _attempt(self, features: Features, prompt: list[int], temperature: float, seed: int | None) -> Attempt:
        params = SamplingParams(temperature=temperature, seed=seed)
        output = await self.run(Request(prompt, params, encoder_features=features))
        tokens = [token for token in output.token_ids if token != self.vocabulary.end]
        text = self.vocabulary.decode(tokens).strip().encode()
        return Attempt(
            tokens,
            ended=output.finish_reason == "stop",
            closed=bool(tokens) and tokens[-1] >= self.vocabulary.first_timestamp,
            temperature=temperature,
            avg_logprob=output.cumulative_logprob / len(output.token_ids),
            compression_ratio=len(text) / len(zlib.compress(text)),
        )
