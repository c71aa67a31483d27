"""Kimi's tiktoken.model against tiktoken, on SmolLM2's vocabulary in that form."""

import base64
import json
import random

import pytest
import tiktoken

from headlong import LLM, ModelError, SamplingParams
from headlong.inputs.text.spelling import BYTE_OF_CHAR
from headlong.inputs.text.tokenizer import Tokenizer
from tests.tiny import edit_json

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT = [r"[\p{Han}]+", _WORD % f"{_UPPER}*{_LOWER}+", _WORD % f"{_UPPER}+{_LOWER}*", r"\p{N}{1,3}"]
SPLIT += [r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
ADDED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 22: "<think>", 255: "[PAD]"}  # by distance from the last rank
PIECES = ["The", " quick", "WE'LL", "camelCase", "naïve", "中文", "的text", "かな", "한글", "12345", "😀", "'s", "é"]
PIECES += [" ", "   ", "\n", "\r\n", "\t", "...", "====", "aaa", "l", "ab", "0", "/", *ADDED.values(), "[BO"]


def write(folder, tokens):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {len(tokens) + at: {"content": text, "special": text != "<think>"} for at, text in ADDED.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "[EOS]"}
    config |= {"bos_token": "[BOS]", "chat_template": "{{ messages[0].content }}<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def bytes_only(tmp_path):
    return write(tmp_path, [bytes([byte]) for byte in range(256)])


def test_ids_and_text(smol_model, tmp_path):
    merges = json.loads((smol_model / "tokenizer.json").read_text())["model"]["merges"]
    merged = (bytes(BYTE_OF_CHAR[char] for char in "".join(pair).replace(" ", "")) for pair in merges)
    tokens = [*(bytes([byte]) for byte in range(256)), *dict.fromkeys(merged), "中文".encode(), "的t".encode()]
    special = {text: len(tokens) + at for at, text in ADDED.items()}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    oracle = tiktoken.Encoding("kimi", pat_str="|".join(SPLIT), mergeable_ranks=ranks, special_tokens=special)
    tokenizer, draw = Tokenizer.load(write(tmp_path, tokens)), random.Random(0)
    for length in [*range(40)] * 20 + [10_000]:
        text = "".join(draw.choices(PIECES, k=length))
        assert (ids := tokenizer.encode(text)) == oracle.encode(text, allowed_special="all")
        assert tokenizer.decode(ids, skip_special_tokens=False) == text
    assert tokenizer.eos_id == special["[EOS]"]
    assert tokenizer.decode([*special.values(), len(tokens) + 3]) == "<think>"


def test_a_chat_under_a_grammar(tiny_copy):
    (tiny_copy / "tokenizer.json").unlink()
    write(tiny_copy, [bytes([byte]) for byte in range(256)])
    with LLM(tiny_copy, device="cpu", threads=1) as llm:
        prompt = llm.get_tokenizer().encode_chat([{"role": "user", "content": "Hi"}])
        [output] = llm.generate([prompt], SamplingParams(regex="[a-c]中", max_tokens=9))
    assert prompt == [*b"Hi", 258] and output.outputs[0].text in ("a中", "b中", "c中")


def test_line_ends_of_windows_and_blank_lines(bytes_only):
    path = bytes_only / "tiktoken.model"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert Tokenizer.load(bytes_only).encode("a[EOS]") == [97, 257]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("AQ== 1", "version https://git-lfs", "line 2"),
        ("AQ== 1", "AQ== 0", "each rank"),
        ("AQ==", "AQE=", "every byte"),
    ],
)
def test_a_damaged_file(bytes_only, old, new, cause):
    path = bytes_only / "tiktoken.model"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ModelError, match=cause):
        Tokenizer.load(bytes_only)


def test_an_added_token_that_does_not_follow_the_vocabulary(bytes_only):
    edit_json(bytes_only / "tokenizer_config.json", added_tokens_decoder={"163584": {"content": "[BOS]"}})
    with pytest.raises(ModelError, match="163584"):
        Tokenizer.load(bytes_only)


def test_another_classs_file_is_not_read_with_kimis_rules(bytes_only):
    edit_json(bytes_only / "tokenizer_config.json", tokenizer_class="QWenTokenizer")
    assert Tokenizer.load(bytes_only) is None
