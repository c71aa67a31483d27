"""/tokenize in each form, /detokenize and /tokenizer_info, against transformers."""

import pytest
from transformers import AutoTokenizer

from tests.server.harness import CHAT, HELLO, refusal

TEXT = "a é<|fim_prefix|>"


@pytest.fixture(scope="module")
def oracle(coder_folder):
    return AutoTokenizer.from_pretrained(coder_folder)


def post(api, route, **body):
    response = api.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_vllms_form(coder, oracle):
    ids = oracle.encode(TEXT)
    expected = {"count": len(ids), "max_model_len": 512, "tokens": ids, "token_strs": oracle.convert_ids_to_tokens(ids)}
    assert post(coder, "/tokenize", model=coder.model, prompt=TEXT, return_token_strs=True) == expected
    assert post(coder, "/tokenize", prompt=TEXT, add_special_tokens=False)["tokens"] == ids[1:]
    assert post(coder, "/tokenize", prompt="")["tokens"] == oracle.encode("")
    assert post(coder, "/tokenize", prompt="a" * 9000)["count"] == 9001  # beyond the context


def test_a_chats_tokens_are_those_of_its_prompt(coder, oracle):
    ids = post(coder, "/tokenize", messages=HELLO)["tokens"]
    assert ids == oracle.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    tools = {"messages": HELLO, "tools": [{"name": "f"}]}
    assert post(coder, "/tokenize", **tools)["count"] == coder.post(CHAT, **tools).json()["usage"]["prompt_tokens"]


def test_llama_cpps_form(coder, oracle):
    ids = oracle.encode(TEXT)
    assert post(coder, "/tokenize", content=TEXT) == {"tokens": ids[1:]}
    pieces = ["<s>", "a", " ", [0xC3], [0xA9], "<|fim_prefix|>"]
    expected = [{"id": id, "piece": piece} for id, piece in zip(ids, pieces, strict=True)]
    assert post(coder, "/tokenize", content=TEXT, add_special=True, with_pieces=True) == {"tokens": expected}


def test_detokenize(coder, oracle):
    text = oracle.decode(ids := oracle.encode(TEXT))
    assert post(coder, "/detokenize", tokens=ids) == {"prompt": text, "content": text}


def test_tokenizer_info(coder, oracle):
    info = coder.http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["chat_template"]) == (oracle.bos_token, oracle.chat_template)


@pytest.mark.parametrize(
    ("route", "body", "status", "param"),
    [
        ("/tokenize", {"prompt": ["a"]}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/tokenize", {"messages": []}, 400, "messages"),
        ("/tokenize", {"content": "a", "parse_special": False}, 400, "parse_special"),
        ("/detokenize", {"tokens": [301]}, 400, "tokens"),
        ("/detokenize", {}, 400, "tokens"),
    ],
)
def test_an_error_has_openais_shape(coder, route, body, status, param):
    assert refusal(coder.http.post(route, json=body), status)["param"] == param


def test_tgis_form_keeps_its_own_errors(coder):
    assert coder.http.post("/tokenize", json={"inputs": 1}).json()["error_type"] == "validation"
