"""Files as phones, browsers and pipes write them."""

import io
import struct

import av
import numpy as np
import pytest

from headlong import RequestError
from tests.audio.files import KINDS, Track, convert, mux, pitches, samples_of, tone, wav

LOW, HIGH = wav(tone(400)), wav(tone(900))
SILENCE = wav(np.zeros(16000))
FRAGMENTS = {"movflags": "frag_keyframe+empty_moov+default_base_moof", "frag_duration": "250000"}


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "aac", {}),  # the header comes last
        ("mp4", "aac", FRAGMENTS),  # as Safari records
        ("mp4", "libopus", FRAGMENTS),
        ("mov", "pcm_s16le", {}),
        ("webm", "libopus", {"live": "1"}),  # with no lengths, as Chrome and Firefox record
        ("matroska", "flac", {}),
        ("mpeg", "mp2", {}),
    ],
)
@pytest.mark.parametrize("video", [False, True])
def test_recordings_with_and_without_pictures(container, codec, options, video):
    assert pitches(mux(container, [Track(wav(tone(400, seconds=2)), codec)], options, video=video)) == [400, 400]


def test_long_pcm_in_a_movie_is_not_taken_for_a_huge_index():
    assert pitches(mux("mov", [Track(wav(tone(400, seconds=20)), "pcm_s16le")])) == [400] * 20


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "aac", "vorbis", "opus", "m4a", "webm"])
def test_joined_files_are_all_heard_whatever_their_forms(kind):
    layout = "stereo" if kind == "vorbis" else "mono"
    files = convert(LOW, *KINDS[kind]), convert(HIGH, *KINDS[kind], 24000, layout), convert(LOW, *KINDS[kind])
    assert pitches(b"".join(files)) == [400, 900, 400]


def test_chained_ogg_may_change_its_codec():
    assert pitches(convert(LOW, *KINDS["vorbis"]) + convert(HIGH, *KINDS["opus"])) == [400, 900]


@pytest.mark.parametrize("kind", ["mp3", "aac"])
def test_large_cover_art_is_not_damage_wherever_it_is(kind):
    tag = b"ID3\3\0\0" + bytes([1, 0, 0, 0]) + np.random.default_rng(0).bytes(2**21)
    low, high = (convert(each, *KINDS[kind]) for each in (LOW, HIGH))
    assert pitches(tag + low + tag + high + tag) == [400, 900]


@pytest.mark.parametrize("size", [0, 1000, 4096, 2**31 - 1, 2**32 - 1])
def test_a_wav_is_read_to_its_end_whatever_its_header_says(size):
    riff = struct.pack("<I", min(size + 36, 2**32 - 1))
    np.testing.assert_array_equal(
        samples_of(LOW[:4] + riff + LOW[8:40] + struct.pack("<I", size) + LOW[44:]), samples_of(LOW)
    )


@pytest.mark.parametrize("tag", [b"LIST" + struct.pack("<I", 1000) + b"x" * 1000, b"TAG" + b"x" * 125], ids=len)
def test_a_tag_after_a_wav_is_not_sound(tag):
    np.testing.assert_array_equal(samples_of(LOW + tag), samples_of(LOW))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize(
    ("tracks", "heard"),
    [
        ([Track(LOW), Track(HIGH, default=True)], [900]),
        ([Track(LOW, language="eng"), Track(HIGH, language="deu")], [400]),
        ([Track(SILENCE, default=True), Track(HIGH)], [900]),
        ([Track(LOW, default=True), Track(HIGH, default=True, start=1)], [400, 900]),
    ],
    ids=["default", "dub", "silent", "together"],
)
def test_which_tracks_are_heard(container, tracks, heard):
    assert pitches(mux(container, tracks)) == heard


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("webm", "libopus")])
def test_times_are_those_of_the_video(container, codec):
    assert pitches(mux(container, [Track(HIGH, codec, start=2)], video=True)) == [0, 0, 900]


def test_a_gap_and_all_joined_files_and_tracks_count_towards_the_limits():
    with pytest.raises(RequestError, match="longer than the limit of 5 s"):
        samples_of(mux("webm", [Track(HIGH, "libopus", start=10**6)], video=True), max_seconds=5)
    with pytest.raises(RequestError, match="longer than the limit of 5 s"):
        samples_of(LOW * 6, max_seconds=5)
    with pytest.raises(RequestError, match="samples over all of its channels"):
        samples_of(mux("matroska", [Track(LOW, "flac")] * 5), max_seconds=1)
    with pytest.raises(RequestError, match=r"too many audio tracks that play together \(9\)"):
        samples_of(mux("matroska", [Track(LOW, "flac")] * 9))
    with pytest.raises(RequestError, match="more than 4096 files"):
        samples_of(wav(np.zeros(0))[:12] * 4097)


def test_a_video_without_sound_is_refused():
    with pytest.raises(RequestError, match="holds no audio"):
        samples_of(mux("mp4", [], video=True))


@pytest.mark.parametrize(
    ("codec", "options", "box", "offset"),
    [
        ("aac", {}, b"stsz", 8),
        ("aac", {}, b"elst", 4),
        ("aac", FRAGMENTS, b"trun", 4),
        ("pcm_s16le", {}, b"stsc", 12),
    ],
)
def test_a_header_that_claims_a_huge_index_is_refused_unopened(codec, options, box, offset, monkeypatch):
    data = bytearray(mux("mov", [Track(LOW, codec)], options))
    struct.pack_into(">I", data, data.index(box) + 4 + offset, 10**9)
    monkeypatch.delattr(av, "open")
    with pytest.raises(RequestError, match="lists more than a file of its size can hold"):
        samples_of(bytes(data))


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile tone.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\ntone.wav\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "hls"],
)
def test_a_playlist_is_not_followed(playlist, tmp_path, monkeypatch):
    (tmp_path / "tone.wav").write_bytes(LOW)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="not WAV"):
        samples_of(playlist.encode())


def test_a_movie_that_keeps_its_sound_in_another_file_is_not_followed(tmp_path):
    movie = mux("mov", [Track(LOW, "pcm_s16le")])
    (path := tmp_path / "sound.mov").write_bytes(movie)
    name = bytes(path) + b"\0" * (len(bytes(path)) % 2)
    alias = (
        bytes(130) + struct.pack(">hh", -1, -1) + bytes(16) + struct.pack(">HH", 2, len(name)) + name + b"\xff\xff\0\0"
    )
    reference = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias

    data = bytearray(movie)
    start = data.index(b"dref") + 12
    data[start : start + 12] = reference
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        at = data.rindex(box, 0, start) - 4
        struct.pack_into(">I", data, at, int.from_bytes(data[at : at + 4]) + len(reference) - 12)

    trusting = {"enable_drefs": "1", "use_absolute_path": "1"}
    with av.open(io.BytesIO(data), container_options=trusting) as container:
        assert sum(frame.samples for frame in container.decode(audio=0)) == 48000
    with pytest.raises(RequestError, match="holds no audio"):
        samples_of(bytes(data))
