import itertools
import json
import logging
import re
import shutil
import socket
import sys

import numpy as np
import openai
import pytest
import safetensors.numpy
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from headlong import LLM, Request, RequestError, SamplingParams, audio_features
from headlong.inputs.audio.decoding import decode
from headlong.inputs.audio.samples import concatenate
from tests.audio.files import KINDS, Track, convert, mux, read_wav, wav
from tests.faults.harness import engine_in_a_thread
from tests.server.harness import MODEL, PATIENCE, events, refusal, serve_in_thread, wait_until
from tests.speech import speak
from tests.tiny import edit_json

WHISPER = "openai/whisper-tiny"
TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
MAX_BYTES, MAX_SECONDS = 3_000_000, 400
STORY = {  # a word of each sentence that even the smallest model gets right
    "morning": "Good morning, and welcome to the program.",
    "music": "Today we are going to listen to some music.",
    "important": "This is a very important question for all of us.",
    "people": "Many people live in the city, and many live in the country.",
    "children": "The children go to school at nine o'clock.",
    "computer": "I would like to buy a new computer next year.",
    "family": "My family is coming to visit me on Sunday.",
    "thank": "Thank you very much for listening.",
}
PAUSE = 1.5  # seconds after each


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapter")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4}))
    a, b = np.random.default_rng(0).normal(0, 0.02, (2, 4, 384)).astype(np.float32)
    name = "base_model.model.model.decoder.layers.0.self_attn.q_proj"
    tensors = {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b.T.copy()}
    safetensors.numpy.save_file(tensors, adapter / "adapter_model.safetensors")
    limits = {"max_body_bytes": 1000, "max_audio_bytes": MAX_BYTES, "max_audio_seconds": MAX_SECONDS}
    with serve_in_thread(WHISPER, max_num_seqs=2, lora_modules={"tuned": adapter}, **limits) as api:
        yield api


@pytest.fixture(scope="module")
def say(tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    return lambda text, voice="en": speak(text, path, voice)


@pytest.fixture(scope="module")
def hello(say):
    return say(STORY["thank"]).read_bytes()


@pytest.fixture(scope="module")
def story(say):
    """The file, and when each sentence starts and the last one ends."""
    sentences = [read_wav(say(text)) for text in STORY.values()]
    rate = sentences[0][1]
    parts = [np.pad(samples, (0, int(PAUSE * rate))) for samples, _ in sentences]
    return wav(np.concatenate(parts), rate), np.cumsum([0, *map(len, parts)]) / rate


def transcribe(api, file, **fields):
    return api.openai.audio.transcriptions.create(**{"model": MODEL, "file": ("audio", file)} | fields)


def upload(api, file, route=TRANSCRIPTIONS, **fields):
    return api.http.post(route, files={"file": file}, data=fields)


def words(text):
    return re.findall(r"\w+", text.lower())


def test_each_format(whisper, hello):
    reply = transcribe(whisper, hello, response_format="verbose_json", timestamp_granularities=["segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(reply.to_dict())
    [segment] = reply.segments
    assert words(reply.text) == words(STORY["thank"])
    assert (reply.language, segment.id, segment.seek, segment.text) == ("english", 0, 0, f" {reply.text}")
    assert reply.duration == pytest.approx((len(hello) - 44) / 2 / 22050, abs=0.002)
    assert 0 <= segment.start < 1 < segment.end <= reply.duration

    assert transcribe(whisper, hello, model="whisper-1").to_dict() == {
        "text": reply.text,
        "usage": {"type": "duration", "seconds": np.ceil(reply.duration)},
    }
    times = f"00:00:{segment.start:06.3f} --> 00:00:{segment.end:06.3f}"
    assert transcribe(whisper, hello, response_format="text") == f"{reply.text}\n"
    assert transcribe(whisper, hello, response_format="vtt") == f"WEBVTT\n\n{times}\n{reply.text}\n\n"
    assert transcribe(whisper, hello, response_format="srt") == f"1\n{times.replace('.', ',')}\n{reply.text}\n\n"


@pytest.mark.parametrize("kind", ["flac", "mp3", "opus", "aac", "m4a", "webm"])
def test_each_kind_of_file_in_stereo(whisper, hello, kind):
    file = convert(hello, *KINDS[kind], 48000 if kind in ("opus", "webm") else 44100, "stereo")
    assert words(transcribe(whisper, file).text) == words(STORY["thank"])


def test_a_video(whisper, hello):
    assert words(transcribe(whisper, mux("mp4", [Track(hello)], video=True)).text) == words(STORY["thank"])


@pytest.mark.parametrize(
    ("start", "noise", "after_speech"), [(29.2, 0, False), (59.2, 0.01, False), (28.5, 0, True), (59.2, 0, True)]
)
def test_speech_at_a_windows_edge_is_whole(whisper, say, start, noise, after_speech):
    (first, rate), (second, _) = (read_wav(say(STORY[word])) for word in ("thank", "morning"))
    samples = np.pad(second, (round(start * rate), 0))
    samples[: len(first)] = first * after_speech
    samples += np.random.default_rng(0).normal(0, noise, len(samples))
    reply = transcribe(whisper, wav(samples, rate), response_format="verbose_json")
    assert words(reply.text)[:-1] == (words(STORY["thank"]) * after_speech + words(STORY["morning"]))[:-1]
    assert reply.segments[-1].start == pytest.approx(start, abs=1)


def test_silence_after_speech_adds_no_words(whisper, hello):
    assert words(transcribe(whisper, hello + wav(np.zeros(8000 * 70), 8000)).text) == words(STORY["thank"])


@pytest.mark.parametrize("gains", [(1, -1), (1e-6, 1e-6), (32768, 0)], ids=["cancelling", "quiet", "unscaled"])
def test_channels_at_any_gains(whisper, say, gains):
    samples, rate = read_wav(say(STORY["thank"]))
    header = convert(wav(np.zeros(1), rate), "wav", "pcm_f32le", rate)
    file = header[: header.index(b"data") + 4] + bytes(4) + np.outer(samples, gains).astype("<f4").tobytes()
    assert words(transcribe(whisper, file).text) == words(STORY["thank"])


@engine_in_a_thread()
def test_a_folder_as_transformers_5_saves_it(whisper, hello, tmp_path):
    for kind in (WhisperForConditionalGeneration, WhisperProcessor):
        kind.from_pretrained(WHISPER).save_pretrained(tmp_path)
    assert not (tmp_path / "preprocessor_config.json").exists()
    with serve_in_thread(tmp_path, max_num_seqs=1) as api:
        saved, published = (transcribe(each, hello, response_format="verbose_json") for each in (api, whisper))
    assert saved == published


def test_hints_and_unknown_fields_change_nothing(whisper, hello):
    extra = {"top_p": 1.0, "vad_filter": True}
    reply = transcribe(whisper, hello, chunking_strategy={"type": "server_vad"}, extra_body=extra)
    assert words(reply.text) == words(STORY["thank"])


def test_a_seed_repeats_a_sampled_transcript(whisper, hello):
    first, again, other = (upload(whisper, hello, temperature=1, seed=seed).json()["text"] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of translations
def test_another_language_is_detected_and_translated(whisper, say):
    file = say("Buenos días. Me gusta mucho la música.", "es").read_bytes()
    reply = transcribe(whisper, file, response_format="verbose_json")
    assert (reply.language, words(reply.text)[-3:]) == ("spanish", ["mucho", "la", "música"])
    assert transcribe(whisper, file, language="Spanish").text == reply.text
    assert (
        transcribe(whisper, file, language="pt", temperature=0.01, response_format="verbose_json").language
        == "portuguese"
    )

    reply = whisper.openai.audio.translations.create(model=MODEL, file=("a", file), response_format="verbose_json")
    assert reply.language == "english"
    assert "music" in words(reply.text)


def test_long_audio_whole_and_streamed(whisper, story):
    file, starts = story
    reply = transcribe(whisper, file, response_format="verbose_json")
    assert reply.duration > 35
    assert len({segment.seek for segment in reply.segments}) > 1
    assert [word for word in words(reply.text) if word in STORY] == list(STORY)
    assert all(a.start < a.end <= b.start for a, b in itertools.pairwise(reply.segments))
    for word, (start, end) in zip(STORY, itertools.pairwise(starts), strict=True):
        [segment] = (segment for segment in reply.segments if word in words(segment.text))
        assert segment.start < end and start < segment.end

    *deltas, done = transcribe(whisper, file, stream=True)
    assert [delta.type for delta in deltas] == ["transcript.text.delta"] * len(reply.segments)
    assert done.type == "transcript.text.done"
    assert "".join(delta.delta for delta in deltas) == done.text == reply.text


def test_the_log_counts_the_encoders_rows_as_prompt_and_users_share_none(whisper, say, caplog):
    def counts(user):
        with caplog.at_level(logging.INFO, "headlong"):
            id = upload(whisper, file, temperature=0.01, user=user).headers["x-request-id"]
            wait_until(lambda: any(getattr(r, "fields", {}).get("request_id") == id for r in caplog.records))
        fields = next(r.fields for r in caplog.records if getattr(r, "fields", {}).get("request_id") == id)
        return fields["prompt_tokens"], fields["cached_tokens"]

    file = say(STORY["children"]).read_bytes()
    assert counts("a") == counts("b") == (2 * 1500 + 2, 1500)


def test_silence_gives_no_text(whisper):
    silence = wav(np.zeros(16000 * 5))
    assert transcribe(whisper, silence, response_format="verbose_json").segments == []
    assert events(upload(whisper, silence, stream=True)) == [{"type": "transcript.text.done", "text": ""}]


@pytest.mark.parametrize(
    "fields", [{"model": "tuned"}, {"prompt": "Good night, " * 300}, {"temperature": 0.01}], ids=list
)
def test_fields_reach_the_model(whisper, hello, fields):
    plain, changed = (transcribe(whisper, hello, response_format="verbose_json", **each) for each in ({}, fields))
    assert changed.segments != plain.segments


@engine_in_a_thread()
def test_a_model_that_knows_only_english(whisper, hello, tmp_path):
    folder = shutil.copytree(whisper.llm.folder, tmp_path / "english")
    edit_json(
        folder / "generation_config.json",
        drop=["lang_to_id", "task_to_id", "forced_decoder_ids"],
        is_multilingual=False,
    )
    edit_json(folder / "config.json", drop=["forced_decoder_ids"])
    with serve_in_thread(folder, max_num_seqs=1) as api:
        assert (
            transcribe(api, hello, language="en", temperature=0.01, response_format="verbose_json").language
            == "english"
        )
        assert refusal(upload(api, hello, language="de"))["param"] == "language"
        assert "cannot translate" in refusal(upload(api, hello, TRANSLATIONS))["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_stops_the_work(whisper, story, stream):
    def abandoned():
        return float(re.search(r"^headlong_abandoned_requests_total (.*)", whisper.http.get("/metrics").text, re.M)[1])

    samples = np.frombuffer(story[0][44:], "<i2")[::4] / 32768
    file = wav(np.tile(samples, 6), 22050 // 4)
    request = whisper.http.build_request("POST", TRANSCRIPTIONS, files={"file": file}, data={"stream": stream})
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    before, steps = abandoned(), whisper.llm.stats().steps
    with socket.create_connection((request.url.host, request.url.port), PATIENCE) as connection:
        connection.sendall(f"POST {TRANSCRIPTIONS} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        if stream:
            assert connection.recv(1)
        wait_until(lambda: whisper.llm.stats().steps > steps + 2)
    wait_until(lambda: abandoned() == before + 1)
    whisper.wait_for(running=0)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (
            {"response_format": "verbose_json", "timestamp_granularities": ["segment", "word"]},
            "timestamp_granularities",
        ),
        ({"timestamp_granularities": ["segment"]}, "timestamp_granularities"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"include": ["logprobs"]}, "include"),
        ({"extra_body": {"keywords": ["Headlong"]}}, "keywords"),
        ({"extra_body": {"top_p": 0.5}}, "top_p"),
        ({"extra_body": {"langauge": "de"}}, "langauge"),
        ({"language": "klingon"}, "language"),
        ({"prompt": "<|notimestamps|>"}, "prompt"),
        ({"prompt": "a" * 100_000}, "prompt"),
        ({"temperature": 1.5}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fields_are_refused_by_name(whisper, hello, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(whisper, hello, **fields)
    assert caught.value.param == param


def test_bad_files_are_refused_before_the_model_hears_them(whisper, hello):
    steps = whisper.llm.stats().steps
    endless = convert(wav(np.zeros(1000 * (MAX_SECONDS + 1)), 1000), *KINDS["flac"], 1000, "mono")
    for file, problem in [(b"", "is empty"), (hello[:30], "is damaged"), (endless, f"limit of {MAX_SECONDS} s")]:
        error = refusal(upload(whisper, file, stream=True))
        assert error["param"] == "file" and problem in error["message"]
    assert str(MAX_BYTES) in refusal(upload(whisper, bytes(MAX_BYTES)), 413)["message"]
    assert refusal(whisper.http.post("/v1/completions", content=bytes(1001)), 413)
    assert refusal(upload(whisper, hello, model="other"), 404)
    assert whisper.llm.stats().steps == steps


def test_bad_forms_are_refused(whisper):
    def problem(**request):
        return refusal(whisper.http.post(TRANSCRIPTIONS, **request))["message"]

    form = {"Content-Type": "multipart/form-data; boundary=b"}
    assert "must be multipart/form-data" in problem(json={"file": "a.wav"})
    assert "last boundary" in problem(content=b"nonsense", headers=form)
    assert "not a valid form" in problem(content=b"--b--", headers={"Content-Type": "multipart/form-data"})
    assert "not a valid form" in problem(content=b"--b\r\nX: y\r\n\r\na\r\n--b--\r\n", headers=form)
    assert "ends before" in problem(content=b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\na', headers=form)
    assert problem(files={"model": (None, MODEL)}) == "file is required"
    assert "must be one uploaded file" in problem(files={"file": (None, "a.wav")})
    assert "needs a filename" in problem(files={"file": (None, b"\xff")})
    assert problem(files=[("file", b"a"), ("file", b"b")]) == "file is given twice"
    assert "more than 64 parts" in problem(files=[("include[]", (None, "a"))] * 65)


def test_a_text_model_is_refused(tiny_api, hello):
    assert "must be a speech model" in refusal(upload(tiny_api, hello))["message"]


def test_a_missing_extra_is_named(whisper, hello, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delattr("headlong.server.openai.audio", raising=False)
    for module in ("headlong.inputs.audio.decoding", "headlong.server.openai.audio"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    assert "pip install 'headlong[audio]'" in refusal(upload(whisper, hello), 500)["message"]


def test_features_from_python(say):
    with LLM(WHISPER, device="cpu", max_num_seqs=1) as llm:
        markers = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
        prompt = llm.get_tokenizer().encode(markers, add_special_tokens=False)
        features = audio_features(say(STORY["thank"]), llm.folder)
        [out] = llm.generate(Request(prompt, SamplingParams(temperature=0), encoder_features=features))
        samples = concatenate(list(decode(say(STORY["thank"]).read_bytes(), 16000, 30, "audio")))
        audio = {"multi_modal_data": {"audio": (samples, 16000)}}
        in_vllms_forms = [
            {"prompt": markers} | audio,
            {"encoder_prompt": {"prompt": ""} | audio, "decoder_prompt": markers},
        ]
        assert [each.outputs for each in llm.generate(in_vllms_forms, SamplingParams(temperature=0))] == [
            out.outputs
        ] * 2
        with pytest.raises(RequestError, match="sample_rate"):
            llm.generate({"prompt": markers, "multi_modal_data": {"image": b""}})
    assert words(out.outputs[0].text) == words(STORY["thank"])
