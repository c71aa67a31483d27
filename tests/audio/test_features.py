import subprocess
import sys

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor, WhisperProcessor, WhisperTokenizer

from headlong import ModelError, RequestError, audio_features
from tests.audio.files import read_wav, tone, wav
from tests.speech import speak


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    WhisperFeatureExtractor().save_pretrained(folder := tmp_path_factory.mktemp("whisper"))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("length", [1, 50_001, 480_000])
def test_features_equal_those_of_transformers(bins, length, tmp_path):
    (extractor := WhisperFeatureExtractor(feature_size=bins)).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    speech, _ = read_wav(speak("How much wood would a woodchuck chuck?", tmp_path / "speech.wav"))
    samples = np.resize(speech, length).astype(np.float32)
    features = audio_features(samples, tmp_path, sample_rate=16000)
    assert (features.shape, features.dtype) == ((3000, bins), np.float32)
    np.testing.assert_allclose(features, extractor(samples, sampling_rate=16000).input_features[0].T, atol=1e-4)


@pytest.mark.parametrize("beside_older", [False, True])
def test_a_processor_as_transformers_5_saves_it(beside_older, tmp_path):
    if beside_older:
        WhisperFeatureExtractor(feature_size=80).save_pretrained(tmp_path)
    WhisperProcessor(WhisperFeatureExtractor(feature_size=128), WhisperTokenizer()).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    assert (tmp_path / "preprocessor_config.json").exists() == beside_older
    expected = WhisperFeatureExtractor.from_pretrained(tmp_path)(tone(), sampling_rate=16000).input_features[0].T
    np.testing.assert_allclose(audio_features(tone(), tmp_path, sample_rate=16000), expected, atol=1e-4)


def test_a_path_its_bytes_and_its_samples_agree(folder, tmp_path):
    path = speak("Hello", tmp_path / "speech.wav")
    samples, rate = read_wav(path)
    expected = audio_features(path, folder)
    np.testing.assert_array_equal(audio_features(str(path), folder), expected)
    np.testing.assert_array_equal(audio_features(path.read_bytes(), folder), expected)
    np.testing.assert_allclose(
        audio_features(np.outer(samples, [0.5, 1.5]), folder, sample_rate=rate), expected, atol=1e-3
    )


@pytest.mark.parametrize("gains", [(1, -1), (1, 0), (0, 0, 1, 0, 0, 0), (1, -1, 0, 0, 0), (1, -1) * 8], ids=str)
def test_no_layout_of_channels_loses_the_speech(folder, tmp_path, gains):
    samples, rate = read_wav(speak("Hello", tmp_path / "speech.wav"))
    channels = np.outer(samples, gains)
    for audio, sample_rate in ((channels, rate), (wav(channels, rate), None)):
        change = audio_features(audio, folder, sample_rate=sample_rate) - audio_features(wav(samples, rate), folder)
        assert np.ptp(change) < 0.01  # only the level differs


@pytest.mark.parametrize(
    ("audio", "rate", "problem"),
    [
        (tone(), None, "sample_rate must be an integer"),
        (wav(tone()), 16000, "sample_rate is only for samples"),
        (tone(seconds=31), 16000, "longer than the limit of 30 s"),
        (wav(tone(seconds=31)), None, "longer than the limit of 30 s"),
        (np.zeros((2, 16000)), 16000, r"\[samples, channels\], not \[2, 16000\]"),
        ([], 16000, "must have the shape"),
        ((tone() * 32767).astype(np.int16), 16000, "from -1 to 1"),
        ([np.nan], 16000, "from -1 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(folder, audio, rate, problem):
    with pytest.raises(RequestError, match=problem):
        audio_features(audio, folder, sample_rate=rate)


def test_a_text_model_is_refused(tiny_model):
    with pytest.raises(ModelError, match=r"preprocessor_config\.json is missing"):
        audio_features(tone(), tiny_model, sample_rate=16000)


def test_only_decoding_needs_the_extra_and_nothing_needs_torch(folder):
    script = """
import sys
sys.modules.update(av=None, python_multipart=None, multipart=None, torch=None)
import headlong.server.app
print(headlong.audio_features([0.0], sys.argv[1], sample_rate=16000).shape)
try:
    headlong.audio_features(b"RIFF", sys.argv[1])
except ImportError as error:
    print(error)
del sys.modules["av"], sys.modules["python_multipart"]
import headlong.server.openai.audio
"""
    output = subprocess.check_output([sys.executable, "-c", script, folder], text=True)
    assert output.splitlines() == ["(3000, 80)", "audio needs the module av: pip install 'headlong[audio]'"]
