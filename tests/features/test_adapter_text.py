"""The tokenizer, chat template and generation config that an adapter's folder may bring."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from headlong import LoRARequest, RequestError
from tests.tiny import save_lora

CHAT = [{"role": "user", "content": "hi"}]
OWN = "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ eos_token }}"


@pytest.fixture(scope="module")
def weights(oracle, tmp_path_factory):
    save_lora(oracle, folder := tmp_path_factory.mktemp("lora"))
    return folder


@pytest.fixture
def folder(weights, tmp_path):
    return shutil.copytree(weights, tmp_path / "lora")


def rendered(tokenizer, **variables):
    return tokenizer.decode(tokenizer.encode_chat(CHAT, **variables), skip_special_tokens=False)


def test_a_folder_without_them_has_the_models(llm, folder):
    assert llm.get_tokenizer(folder) is llm.get_tokenizer()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", OWN),
        ("chat_template.json", json.dumps({"chat_template": OWN})),
        ("tokenizer_config.json", json.dumps({"chat_template": OWN})),
        ("tokenizer_config.json", json.dumps({"chat_template": [{"name": "default", "template": OWN}]})),
    ],
)
def test_a_template_alone(llm, folder, name, content):
    (folder / name).write_text(content)
    assert rendered(llm.get_tokenizer(folder)) == rendered(llm.get_tokenizer(LoRARequest("a", 1, folder))) == "[hi]"
    assert rendered(llm.get_tokenizer()) == "u:hi;a:"


def test_a_tokenizer_as_transformers_saves_it(llm, tiny_model, folder):
    theirs = AutoTokenizer.from_pretrained(tiny_model)
    theirs.add_special_tokens({"eos_token": "<|end|>"})
    theirs.chat_template = {"default": OWN, "tool_use": "tools"}
    theirs.save_pretrained(folder)
    ours = llm.get_tokenizer(folder)
    assert ours.encode_chat(CHAT) == theirs.apply_chat_template(CHAT)["input_ids"]
    assert ours.eos_id == theirs.eos_token_id == 256 and rendered(ours, tools=[]) == "tools"


def test_a_tokenizer_without_a_template_has_the_models(llm, tiny_model, folder):
    theirs = AutoTokenizer.from_pretrained(tiny_model)
    theirs.add_tokens(["hi"])
    theirs.chat_template = None
    theirs.save_pretrained(folder)
    assert 256 in llm.get_tokenizer(folder).encode_chat(CHAT) and rendered(llm.get_tokenizer(folder)) == "u:hi;a:"


def test_a_folder_is_followed_and_a_name_keeps_what_it_was_loaded_with(llm, folder, tmp_path):
    (folder / "chat_template.jinja").write_text("old")
    llm.load_lora("chat", folder)
    assert llm.get_tokenizer("chat") is llm.get_tokenizer(shutil.copytree(folder, tmp_path / "twin"))
    (folder / "chat_template.jinja").write_text("newer")
    assert [rendered(llm.get_tokenizer(lora)) for lora in ("chat", folder)] == ["old", "newer"]
    llm.unload_lora("chat")


def test_a_damaged_tokenizer_is_refused(llm, folder):
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(RequestError, match=r"tokenizer\.json is damaged"):
        llm.load_lora("damaged", folder)
