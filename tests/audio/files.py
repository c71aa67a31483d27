"""Audio files, made in memory."""

import io
import wave

import av
import numpy as np

KINDS = {
    "wav": ("wav", "pcm_s24le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "vorbis": ("ogg", "vorbis"),
    "opus": ("ogg", "libopus"),
}


def wav(samples, rate=16000):
    """From floats [samples] or [samples, channels]."""
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((samples.shape[1] if samples.ndim == 2 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).round().astype("<i2").tobytes())
    return buffer.getvalue()


def read_wav(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768, file.getframerate()


def convert(data, container, codec, rate=48000, layout="stereo"):
    with av.open(io.BytesIO(data)) as source, av.open(buffer := io.BytesIO(), "w", container) as target:
        stream = target.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        for frame in [*source.decode(audio=0), None]:
            target.mux(stream.encode(frame))
    return buffer.getvalue()


def tone(hertz=440, rate=16000, seconds=1):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)
