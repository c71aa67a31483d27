"""Computes a request's `encoder_features` (a log-mel spectrogram) from audio, for Python callers."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from headlong.api import checks
from headlong.inputs.audio.mel import Features, LogMel, to_features
from headlong.inputs.audio.samples import Samples, concatenate, scale_for_mix
from headlong.loader.files import locate_model
from headlong.types.errors import RequestError
from headlong.types.requests import Request


def audio_features(
    audio: str | os.PathLike[str] | bytes | ArrayLike, model: str | os.PathLike[str], *, sample_rate: int | None = None
) -> Features:
    """The `encoder_features` [frames, bins] of one window of speech, which for Whisper is up to 30 s.

    `audio` is the path or the bytes of an audio or video file; or floats from -1 to 1, [samples] or
    [samples, channels], with their `sample_rate`. `model` is a Hugging Face id, or a folder such as `llm.folder`.
    """
    mel = LogMel.load(locate_model(model, None, weights=False))
    if not isinstance(audio, str | os.PathLike | bytes):
        samples = _from_array(audio, checks.integer("sample_rate", sample_rate, 1, 2**31 - 1), mel)
    elif sample_rate is not None:
        raise RequestError("sample_rate", "is only for samples; a file states its own")
    else:
        samples = _from_file(audio if isinstance(audio, bytes) else Path(audio).read_bytes(), mel)
    return to_features(mel.power(samples[: mel.window]))


def unpack_audio(request: Request, folder: Path) -> Request:
    """Turns a prompt's `multi_modal_data` into `encoder_features`. The prompt that is left is the decoder's."""
    field = "multi_modal_data"
    if request.multi_modal_data is None:
        return request
    if request.encoder_features is not None:
        raise RequestError(field, "cannot be combined with encoder_features")
    rest = request.prompt if isinstance(request.prompt, Mapping) else {"prompt": request.prompt}
    match request.multi_modal_data:
        case {"audio": (samples, int(rate)) | [(samples, int(rate))], **others} if not others:
            features = audio_features(samples, folder, sample_rate=rate)
        case _:
            raise RequestError(field, 'must be {"audio": (samples, sample_rate)}')
    if (has_text := any(rest.values())) and request.decoder_prompt is not None:
        raise RequestError("decoder_prompt", "needs an empty encoder_prompt, as a speech model's encoder takes no text")
    prompt = rest if has_text else request.decoder_prompt or []
    return dataclasses.replace(
        request, prompt=prompt, decoder_prompt=None, encoder_features=features, multi_modal_data=None
    )


def _from_file(data: bytes, mel: LogMel) -> Samples:
    from headlong.inputs.audio.decoding import decode  # needs the audio extra

    return concatenate(list(decode(data, mel.sampling_rate, mel.chunk_length, "audio")))


def _from_array(audio: Any, rate: int, mel: LogMel) -> Samples:
    samples = checks.float_array("audio", audio)
    if not samples.size or samples.ndim not in (1, 2) or len(samples) < samples.size // len(samples):
        raise RequestError("audio", f"must have the shape [samples] or [samples, channels], not {list(samples.shape)}")
    if not np.all(np.abs(samples) <= 16):  # filters overshoot 1 a little; unscaled 16-bit integers by far more
        raise RequestError("audio", "must hold floats from -1 to 1")
    if len(samples) > mel.chunk_length * rate:
        raise RequestError("audio", f"is longer than the limit of {mel.chunk_length} s")
    shares = scale_for_mix(samples.reshape(len(samples), -1))
    if rate == mel.sampling_rate:
        return shares

    from headlong.inputs.audio.decoding import resample  # needs the audio extra

    return resample(shares, rate, mel.sampling_rate)
