"""Prompts that do not fit: how they are refused, and how much of them is read."""

import asyncio
import gc
import threading

import pytest

from headlong import LLM, ContextLengthError
from headlong.api.threads import run_by_size
from headlong.inputs.text.segments import SEGMENT, Segmenter
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.server.openai.body import OpenAiBody
from headlong.types.sampling import MAX_WORD_TOKENS

HUGE = "The cat sat on the mat. " * 50_000
SENTENCE = "This model's maximum context length is 256 tokens"  # what LiteLLM looks for


def chat(text):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.fixture
def read(monkeypatch):
    """The lengths of the texts that the server's tokenizer has been given in segments."""
    lengths, encode = [], Segmenter._encode

    def noting(self, text, start, stop, lead):
        lengths.append(len(text[start:stop]))
        return encode(self, text, start, stop, lead)

    monkeypatch.setattr(Segmenter, "_encode", noting)
    return lengths


BODIES = {
    "text": ("/v1/completions", {"prompt": HUGE}, "prompt"),
    "just over": ("/v1/completions", {"prompt": " a" * 256}, "prompt"),
    "no room": ("/v1/completions", {"prompt": [5] * 256}, "prompt"),
    "ids": ("/v1/completions", {"prompt": [5] * 100_000}, "prompt"),
    "list": ("/v1/completions", {"prompt": ["a", HUGE, HUGE]}, "prompt"),
    "echo": ("/v1/completions", {"prompt": HUGE, "echo": True, "logprobs": 1}, "prompt"),
    "too little truncation": ("/v1/completions", {"prompt": HUGE, "truncate_prompt_tokens": 10**6}, "prompt"),
    "chat": ("/v1/chat/completions", chat(HUGE), "messages"),
    "stream": ("/v1/chat/completions", chat(" a" * 256) | {"stream": True}, "messages"),
}


@pytest.mark.parametrize(("path", "body", "field"), BODIES.values(), ids=BODIES)
def test_overflow_has_openais_code_and_words(tiny_api, read, path, body, field):
    response = tiny_api.http.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "context_length_exceeded", field)
    assert SENTENCE in error["message"] and sum(read) <= SEGMENT
    assert error["code"] in error["message"]  # where LangChain looks for it


@pytest.mark.parametrize("prompt", [[5] * 100_000, [[5] * 256] * 200 + [[5] * 257]], ids=["one", "many"])
def test_too_many_ids_are_not_even_decoded(tiny_api, monkeypatch, prompt):
    monkeypatch.delattr("headlong.server.service.decode_body")
    error = tiny_api.http.post("/v1/completions", json={"prompt": prompt}).json()["error"]
    assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded") and SENTENCE in error["message"]


@pytest.mark.parametrize(
    ("fields", "count"),
    [({"prompt": [5] * 100_000, "truncate_prompt_tokens": 7}, 7), ({"prompt": [[40_000] * 255] * 48}, 255 * 48)],
    ids=["truncated", "many"],
)
def test_a_large_body_of_ids_that_fit_is_served(tiny_api, fields, count):
    assert tiny_api.post("/v1/completions", max_tokens=1, **fields).json()["usage"]["prompt_tokens"] == count


def test_an_overlong_prompt_is_found_before_those_ahead_of_it_are_queued(tiny_api, monkeypatch):
    monkeypatch.setattr(tiny_api.llm, "submit", None)
    response = tiny_api.post("/v1/completions", prompt=[" a" * 200] * 500 + [" a" * 300])
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_truncation_reads_the_end_alone(tiny_api, read):
    body = {"prompt": HUGE, "truncate_prompt_tokens": 7, "max_tokens": 1, "echo": True}
    reply = tiny_api.http.post("/v1/completions", json=body).json()
    assert reply["usage"]["prompt_tokens"] == 7 and reply["choices"][0]["text"].startswith(" cat sat on the mat. ")
    reply = tiny_api.http.post(
        "/v1/chat/completions", json=chat(HUGE) | {"truncate_prompt_tokens": -1, "max_tokens": 2}
    )
    assert reply.json()["usage"]["prompt_tokens"] == 254 and 0 < sum(read) <= 2 * SEGMENT


@pytest.mark.parametrize("name", ["text", "chat"])
def test_a_refused_body_is_freed_without_a_collection(tiny_api, name):
    def count_bodies():
        return sum(issubclass(type(each), OpenAiBody) and each.stop == stop for each in gc.get_objects())

    (path, body, _), stop = BODIES[name], [name]  # the collector lists only structs that hold a container
    gc.collect()
    gc.disable()
    try:
        for _ in range(4):
            tiny_api.http.post(path, json=body | {"stop": stop})
        assert count_bodies() <= 1  # the last may still be on its way out
    finally:
        gc.enable()


def test_tgis_routes_keep_their_shape(tiny_api, read):
    response = tiny_api.http.post("/generate", json={"inputs": HUGE})
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert "`inputs` has more than 256 tokens" in response.json()["error"] and SENTENCE in response.json()["error"]
    response = tiny_api.http.post(
        "/generate", json={"inputs": HUGE, "parameters": {"truncate": 9, "max_new_tokens": 1}}
    )
    assert response.headers["x-prompt-tokens"] == "9" and sum(read) <= 2 * SEGMENT


@pytest.mark.parametrize("words", [[HUGE], [f"{index} {HUGE[:2000]}" for index in range(500)]], ids=["long", "many"])
def test_bad_words_are_read_only_to_their_limit(tiny_api, read, words):
    error = tiny_api.http.post("/v1/completions", json={"prompt": "a", "bad_words": words}).json()["error"]
    assert (error["param"], error["code"]) == ("bad_words", None) and sum(read) <= 4 * MAX_WORD_TOKENS + SEGMENT


def test_python_refuses_as_the_server_does(tiny_folder, read):
    with LLM(tiny_folder, load_format="dummy", kv_cache_tokens=256) as llm:
        for call in (lambda: llm.generate(HUGE), lambda: llm.chat(chat(HUGE)["messages"])):
            with pytest.raises(ContextLengthError, match=SENTENCE):
                call()
    assert sum(read) <= 2 * SEGMENT


def test_tokenize_counts_a_text_beyond_the_context_in_segments(tiny_api, tiny_folder, read):
    text = "Größe: 12 🦒\n" * 4000
    spans = tiny_api.http.post("/tokenize", json={"inputs": text}).json()
    assert [span["id"] for span in spans] == Tokenizer.load(tiny_folder)._backend.encode(text).ids
    assert spans[-1]["stop"] == len(text.encode()) and max(read) <= SEGMENT


def test_models_gives_the_context_length(tiny_api):
    assert [card["max_model_len"] for card in tiny_api.http.get("/v1/models").json()["data"]] == [256]


def test_large_work_leaves_threads_for_small():
    release = threading.Event()

    async def main():
        large = [asyncio.ensure_future(run_by_size(10**6, release.wait, 30)) for _ in range(64)]
        await asyncio.sleep(0)
        await run_by_size(10, release.set)
        return await asyncio.gather(*large)

    assert all(asyncio.run(main()))
