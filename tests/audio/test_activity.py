import numpy as np
import pytest

from headlong.inputs.audio.activity import Activity
from headlong.inputs.audio.mel import LogMel
from tests.audio.files import samples_of, tone
from tests.speech import speak

MEL = LogMel(feature_size=80)
HISS = np.random.default_rng(0).normal(size=MEL.window)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return samples_of(speak("How much wood?", tmp_path_factory.mktemp("speech") / "speech.wav").read_bytes())


def activity(samples):
    return Activity(MEL.power(samples[:, None].astype(np.float32)))


def at(second, samples):
    return np.pad(samples, (round(second * 16000), MEL.window))[: MEL.window]


@pytest.mark.parametrize("steady", [0 * HISS, 0.3 * HISS, tone(50, seconds=30) + 1e-3 * HISS], ids=range(3))
def test_silence_hiss_and_hum_are_not_activity(steady):
    assert not activity(steady)


@pytest.mark.parametrize(("gain", "noise"), [(1, 0), (1e-7, 0), (1, 0.1), (1, 3)])
def test_speech_is_found_however_quiet_and_under_noise_that_is_louder(speech, gain, noise):
    assert 1900 <= activity(at(20, gain * speech) + noise * speech.std() * HISS).lead() < 2000


def test_quiet_speech_is_not_hidden_by_loud_noise_later(speech):
    assert activity(at(0.5, 1e-4 * speech) + at(5, 0.3 * HISS)).lead() == 0
