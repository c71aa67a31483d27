"""A GGUF file's vocabulary tokenizes as the tokenizer.json that it came from."""

import base64
import itertools
import json
import re

import llguidance
import pytest
import tokenizers
from gguf import TokenType
from transformers.integrations.gguf.gguf_tokenizer_mapping import convert_gguf_tokenizer, get_gguf_tokenizer

from headlong.inputs.text.tokenizer import Tokenizer
from headlong.loader.files import locate_model, read_json, read_text
from headlong.loader.gguf.pre_tokenizers import PRE_TOKENIZERS
from tests.models.gguf_files import BYTE_VOCABULARY, write
from tests.text.grammars import Grammars

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = (type.value for type in TokenType)
TEXTS = ["", " ", "the  ab the\n\n  é a", "I'LL pay 12345.6  \t", " 🦒 日本語 ｆｕｌｌ", "a<|im_end|> b</s>the"]  # noqa: RUF001
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def save(tmp_path):
    def save(architecture="llama", others=None, **keys):
        values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        return write(path, {"general.architecture": architecture} | (others or {}) | values)

    return save


@pytest.fixture
def save_pieces(save, write_pieces):
    """The vocabulary of `write_pieces`, and then some tokens with their types."""
    vocab = json.loads((write_pieces() / "tokenizer.json").read_text())["model"]["vocab"]

    def save_pieces(added=None, **keys):
        tokens = [*sorted(vocab, key=vocab.get), *(added or {})]
        types = [UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256, *[NORMAL] * (len(vocab) - 259), *(added or {}).values()]
        scores = [-float(id) for id in range(len(tokens))]
        return save(**{"model": "llama", "tokens": tokens, "token_type": types, "scores": scores} | keys)

    return save_pieces


def assert_alike(ours, theirs, texts=TEXTS):
    for text in texts:
        assert ours.encode(text) == (ids := theirs.encode(text))
        assert ours.decode(ids) == theirs.decode(ids)
    assert ours.eos_id == theirs.eos_id


def test_byte_level_bpe_matches_the_published_tokenizer(save, smol_model, smol, smol_oracle):
    model = read_json(smol_model / "tokenizer.json")["model"]
    path = save(
        model="gpt2",
        pre="smollm",
        tokens=sorted(model["vocab"], key=model["vocab"].get),
        token_type=[CONTROL if id in smol.special_ids else NORMAL for id in range(len(model["vocab"]))],
        merges=[merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]],
        eos_token_id=2,
        bos_token_id=11_000,  # an ordinary token, which must stay one
        others={"tokenizer.chat_template": smol_oracle.chat_template},
    )
    assert_alike(ours := Tokenizer.load(path), smol)
    assert ours.special_ids == smol.special_ids
    assert ours.encode_chat(CHAT) == smol_oracle.apply_chat_template(CHAT, add_generation_prompt=True).input_ids


def test_unigram_matches_the_published_tokenizer(save):
    folder = locate_model("google/flan-t5-small", None, weights=False)
    published = read_json(folder / "tokenizer.json")
    [table] = re.findall(r'"precompiled_charsmap": "([^"]+)"', json.dumps(published["normalizer"]))
    tokens, scores = map(list, zip(*published["model"]["vocab"][:32000], strict=True))
    path = save(
        "t5",
        model="t5",
        tokens=tokens,
        scores=scores,
        token_type=[CONTROL, CONTROL, UNKNOWN] + [NORMAL] * 31997,
        precompiled_charsmap=base64.b64decode(table),
        remove_extra_whitespaces=True,
    )
    assert_alike(Tokenizer.load(path), Tokenizer.load(folder))


@pytest.mark.parametrize("scores", [{}, {"scores": [-1000.0] * 272}], ids=["by score", "by order"])
def test_sentencepiece_matches_its_merges(save_pieces, write_pieces, scores):
    ours = Tokenizer.load(save_pieces(**scores))
    assert_alike(ours, Tokenizer.load(write_pieces()), [text.lstrip(" ") for text in TEXTS])
    Grammars(ours, 272).start("regex", "the( ab)+")


@pytest.mark.parametrize("architecture", ["llama", "phi3", "gemma2"])
def test_sentencepiece_puts_spaces_where_transformers_does(save_pieces, architecture):
    path = save_pieces(architecture=architecture, add_space_prefix=architecture != "gemma2")
    ours, (oracle, _) = Tokenizer.load(path), convert_gguf_tokenizer(*get_gguf_tokenizer(str(path))[:2])
    for text in ["<s>[INST] the<s> a</s>he", "the", *[" the", "  the"] * (architecture != "llama")]:
        assert ours.encode(text, add_special_tokens=False) == oracle.encode(text, add_special_tokens=False).ids


def test_sentencepiece_adds_its_space_before_another_but_not_within_a_grammar(save_pieces):
    tokenizer = Tokenizer.load(save_pieces())
    assert [tokenizer.token_bytes(id) for id in tokenizer.encode(" he")] == [b"<s>", b"  ", b"he"]
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS[:-1]] == TEXTS[:-1]
    within = llguidance.LLTokenizer(tokenizer.describe_with("<end>")[0], eos_token=2)
    assert [tokenizer.token_bytes(id) for id in within.tokenize_str("he the")] == [b"he", b" the"]


def test_bos_eos_and_the_leading_space_follow_the_keys(save_pieces):
    tokenizer = Tokenizer.load(save_pieces(add_bos_token=False, add_eos_token=True, add_space_prefix=False))
    assert [tokenizer.token_bytes(id) for id in tokenizer.encode("he the")] == [b"he", b" the", b"</s>"]
    assert tokenizer.decode(tokenizer.encode(" the")) == " the"


def test_added_tokens_are_matched_whole_and_only_control_tokens_are_hidden(save_pieces):
    added = {"<think>": USER_DEFINED, "<end_of_turn>": USER_DEFINED, "<go>": CONTROL, "<e>": CONTROL, "[PAD]": UNUSED}
    path = save_pieces(added, eot_token_id=275)
    tokenizer = Tokenizer.load(path)
    assert tokenizer.encode("<think><end_of_turn><go>") == [1, 272, 273, 274]
    assert tokenizer.decode(range(272, 277)) == "<think>"
    assert read_json(path / "generation_config.json")["eos_token_id"] == [2, 273, 275]


@pytest.mark.parametrize("ender", ["<|im_end|>", "<EOT>", "<\uff5cend▁of▁sentence\uff5c>"])
def test_a_known_ender_ends_the_text_though_it_is_marked_as_ordinary(save_pieces, ender):
    path = save_pieces({ender: NORMAL})
    assert Tokenizer.load(path).encode(ender) == [1, 272]
    assert read_json(path / "generation_config.json")["eos_token_id"] == [2, 272]


def test_gemma_4_has_merges_no_leading_space_and_always_a_bos(save_pieces, write_pieces):
    merges = [" ".join(pair) for pair in read_json(write_pieces() / "tokenizer.json")["model"]["merges"]]
    added = {"<turn|>": CONTROL, "<|tool_response>": USER_DEFINED}
    path = save_pieces(added, model="gemma4", merges=merges, scores=None, bos_token_id=1, add_bos_token=False)
    ours, theirs = Tokenizer.load(path), Tokenizer.load(save_pieces(added, add_space_prefix=False))
    assert [ours.encode(text) for text in TEXTS[:-1]] == [theirs.encode(text) for text in TEXTS[:-1]]
    assert read_json(path / "generation_config.json")["eos_token_id"] == [272, 273]


@pytest.mark.parametrize(("others", "ends"), [([], [2, 272]), (["<|return|>", "<|call|>"], [2, 273, 274])])
def test_the_end_of_a_message_ends_phi3s_turn_but_not_gpt_osss(save_pieces, others, ends):
    path = save_pieces(dict.fromkeys(["<|end|>", *others], CONTROL))
    assert read_json(path / "generation_config.json")["eos_token_id"] == ends


def test_phi3s_markers_swallow_white_space(save_pieces):
    tokenizer = Tokenizer.load(save_pieces({"<|user|>": CONTROL}, architecture="phi3"))
    assert tokenizer.encode("<|user|>\nthe") == tokenizer.encode("<|user|>the")


def test_templates_are_chosen_by_name(save_pieces):
    templates = {"tokenizer.chat_template": "{{ bos_token }}a", "tokenizer.chat_template.tool_use": "b{{ eos_token }}"}
    template = Tokenizer.load(save_pieces(others=templates)).chat_template
    assert [template.render(CHAT, variables) for variables in ({}, {"tools": []})] == ["<s>a", "b</s>"]


@pytest.mark.parametrize("name", {pre: name for name, pre in PRE_TOKENIZERS.items()}.values())
def test_no_pre_tokenizer_loses_text(save, name):
    tokenizer = Tokenizer.load(save(others=BYTE_VOCABULARY, pre=name))
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|LL| payMe| 12345|.|\n"),
        ("qwen2", "I|'LL| payMe| |1|2|3|4|5|.\n"),
        ("qwen35", "I|'LL| payMe\u0301s| |1|2|.\n"),
        ("lfm2", "I|'LL| payMe|\u0301s| |123|45|.\n"),
        ("llama-bpe", "I|'LL| payMe| |123|45|.\n"),
        ("tekken", "I|'LL| pay|Me| |1|2|3|4|5|.\n"),
        ("gpt-4o", "I'LL| pay|Me| |123|45|.\n"),
        ("kimi-k2", "I'LL| pay|Me|日本|の| |123|45|.\n|/"),
        ("laguna", "I|'LL| payMe| |1|2|.| |\r\n\n|a"),
        ("falcon", "I|'|LL| payMe| |123|45|.|\n"),
        ("deepseek-v3", "I|'LL| payMe| |123|45|.\n"),
        ("deepseek-llm", "I|'|LL| payMe| |12345|.|\n"),
    ],
)
def test_each_pre_tokenizer_cuts_words_its_own_way(save, name, words):
    text, path = words.replace("|", ""), save(others=BYTE_VOCABULARY, pre=name)
    pieces = tokenizers.Tokenizer.from_str(read_text(path / "tokenizer.json")).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in pieces) == words


@pytest.mark.parametrize(
    ("architecture", "name", "stored", "composes"),
    [
        ("qwen35", "qwen35", None, True),
        ("qwen35moe", "qwen35", False, False),
        ("qwen3", "qwen2", None, True),
        ("llama", "qwen35", None, False),
        ("llama", "qwen35", True, True),
    ],
)
def test_text_is_brought_to_nfc_as_the_file_or_else_the_model_says(save, architecture, name, stored, composes):
    tokenizer = Tokenizer.load(save(architecture, BYTE_VOCABULARY, pre=name, **{"normalizer.nfc": stored}))
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == ("\xe9" if composes else "e\u0301")


@pytest.mark.parametrize(("name", "count"), [("gpt-4o", 1), ("llama4", 1), ("kimi-k2", 1), ("qwen2", 2)])
def test_tiktokens_vocabularies_take_a_whole_word_that_no_merge_makes(save, name, count):
    tokens = [*BYTE_VOCABULARY["tokenizer.ggml.tokens"], "ab", "cd"]
    path = save(others=BYTE_VOCABULARY, pre=name, tokens=tokens, token_type=[NORMAL] * 258, merges=["c d"])
    assert len(Tokenizer.load(path).encode("ab")) == count


def test_lagunas_lines_are_those_of_its_own_tokenizer():
    theirs = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"(?:\r?\n)+(?!\r?\n)"), "merged_with_next")
    ours = tokenizers.pre_tokenizers.Split(tokenizers.Regex(PRE_TOKENIZERS["laguna"].patterns[0]), "isolated")
    for text in map("".join, itertools.product("a\r\n", repeat=6)):
        assert ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text)


def test_a_file_may_have_no_vocabulary(save):
    assert Tokenizer.load(save(model="none")) is None
