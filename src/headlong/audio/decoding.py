"""From the bytes of an audio file to the samples of one channel, a block at a time."""

import io
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from headlong.audio.extra import audio_extra
from headlong.audio.mel import Samples
from headlong.types.errors import RequestError

with audio_extra():
    import av

# FFmpeg knows formats that name other files and URLs, and by default it decodes pictures while it looks a file over.
_ONLY_THESE_BYTES = {"format_whitelist": "wav,flac,mp3,ogg", "protocol_whitelist": "none", "codec_whitelist": "none"}
_RATES = range(1000, 768_001)
_VALUES_PER_SECOND = 8 * 48_000  # of the time allowed; it bounds the work on a file that is short but dense
_TOLERATED_DAMAGE = 0.02  # of a file's packets; a stray tag in an MP3 reads as a damaged one


def decode(data: bytes, rate: int, max_seconds: float, field: str) -> Iterator[Samples]:
    """Raises a RequestError for `field` on reaching a fault or the limit. No header's word is taken for the length."""
    if not data:
        raise RequestError(field, "is empty")
    try:
        with av.open(io.BytesIO(data), "r", container_options=_ONLY_THESE_BYTES, metadata_errors="ignore") as container:
            for block in _to_mono(_bounded(_frames(container, field), max_seconds, field), rate):
                if not np.isfinite(block).all():
                    raise RequestError(field, "holds NaN or infinity")
                yield block
    except av.FFmpegError:
        raise RequestError(field, "is damaged, or is not WAV, FLAC, MP3 or OGG audio") from None


def resample(samples: Samples, source_rate: int, rate: int) -> Samples:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), format="flt", layout="mono")
    frame.sample_rate = source_rate
    return np.concatenate([samples[:0], *_to_mono([frame], rate)])


def _frames(container: av.container.InputContainer, field: str) -> Iterator[av.AudioFrame]:
    sound = damaged = 0
    for stream in container.streams.audio[:1]:
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                damaged += 1
                continue
            sound += bool(frames)
            yield from frames
    if damaged > _TOLERATED_DAMAGE * (sound + damaged):
        raise RequestError(field, f"is damaged: {damaged} of its {sound + damaged} packets cannot be decoded")
    if not sound:
        raise RequestError(field, "holds no audio")


def _bounded(frames: Iterable[av.AudioFrame], max_seconds: float, field: str) -> Iterator[av.AudioFrame]:
    seconds, values = 0.0, 0
    for frame in frames:
        if frame.sample_rate not in _RATES:
            raise RequestError(field, f"has {frame.sample_rate} samples a second, outside {_RATES[0]} to {_RATES[-1]}")
        seconds += frame.samples / frame.sample_rate
        values += frame.samples * frame.layout.nb_channels
        if round(seconds, 6) > max_seconds:
            raise RequestError(field, f"is longer than the limit of {max_seconds:g} s")
        if values > (limit := max_seconds * _VALUES_PER_SECOND):
            raise RequestError(field, f"has more than {limit:.0f} samples over all of its channels")
        yield frame


def _to_mono(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[Samples]:
    # Files that were joined end to end may change their form midway.
    for _, run in itertools.groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate, threads=1)
        for frame in itertools.chain(run, [None]):
            for block in resampler.resample(frame):
                channels = block.to_ndarray().reshape(block.samples, -1)
                yield channels.mean(axis=1, dtype=np.float64).astype(np.float32)
