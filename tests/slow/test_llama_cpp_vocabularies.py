"""GGUF vocabularies, against the tokens that llama.cpp expects and computes."""

import json
import subprocess
from pathlib import Path

import pytest

from headlong import ModelError
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.loader.gguf.header import read_header
from headlong.loader.gguf.pre_tokenizers import PRE_TOKENIZERS
from tests.models.gguf_files import write
from tests.slow.llama_cpp import SOURCE, needs_llama_cpp

pytestmark = needs_llama_cpp

SEPARATOR = "\n__ggml_vocab_test__\n"
WITH_TEXTS = ["command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe", "llama-spm"]
WITH_TEXTS += ["mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"]


def vocabulary(name):
    return Path(SOURCE, "models", f"ggml-vocab-{name}.gguf")


def read_texts(name):
    return Path(f"{vocabulary(name)}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)


def assert_tokenizes_as_llama_cpp(path, text):
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    assert Tokenizer.load(path).encode(text, add_special_tokens=False) == json.loads(output)


@pytest.mark.parametrize("name", WITH_TEXTS)
def test_the_expected_tokens(name):
    tokenizer, lines = Tokenizer.load(vocabulary(name)), Path(f"{vocabulary(name)}.out").read_text().splitlines()
    for text, line in zip(read_texts(name), lines, strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split())), text


@pytest.mark.parametrize("name", ["aquila", "bert-bge", "gpt-neox"])
def test_the_refused_vocabularies(name):
    with pytest.raises(ModelError, match="pre-tokenizer 'default'" if name == "aquila" else "architecture"):
        Tokenizer.load(vocabulary(name))


@pytest.mark.parametrize("name", ["baichuan", "nomic-bert-moe"])
def test_those_without_expected_tokens(name):
    assert_tokenizes_as_llama_cpp(vocabulary(name), "Hello, world! It's 3.14 degrees in 北京 and in Việt Nam.")


@pytest.mark.parametrize("name", sorted(set(PRE_TOKENIZERS) - {"laguna", "pixtral"}))
def test_each_pre_tokenizer(tmp_path, name):
    """On Llama 3's vocabulary, whose tokens span many of the cuts. b9222 lacks the two that are left out."""
    header = read_header(vocabulary("llama-bpe"))
    values = {key: header.need(key, list) for key in header.values if key.endswith(("tokens", "token_type", "merges"))}
    values |= {"general.architecture": "llama", "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": name}
    path = write(tmp_path / "vocabulary.gguf", values)
    text = " ".join([*read_texts("llama-bpe"), "payMe HTTPServer's a/b.\n/ 日本語のtext"])
    assert_tokenizes_as_llama_cpp(path, text.replace("Việt", ""))  # a token that no merge makes
