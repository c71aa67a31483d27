"""Fill-in-the-middle prompts, against those that transformers' tokenizers make from each model's recipe."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from headlong import ContextLengthError, RequestError, SamplingParams
from headlong.inputs.text.infill import File, Infill
from headlong.inputs.text.tokenizer import Tokenizer

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
DEEPSEEK = [f"<\uff5cfim▁{role}\uff5c>" for role in ("begin", "hole", "end")]
PREFIX, SUFFIX = "the a\n", "ab é"


def load(write_pieces, markers):
    """As in Qwen's files, the markers are added tokens but not special ones."""
    folder = write_pieces(
        lambda backend: backend.add_tokens([tokenizers.AddedToken(m, normalized=False) for m in markers])
    )
    return Tokenizer.load(folder), folder


@pytest.fixture(scope="module")
def qwen(write_pieces):
    return load(write_pieces, QWEN)[0]


def spell(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("markers", "recipe"),
    [
        (QWEN, "<|fim_prefix|>{p}<|fim_suffix|>{s}<|fim_middle|>"),
        (["<fim_prefix>", "<fim_middle>", "<fim_suffix>"], "<fim_prefix>{p}<fim_suffix>{s}<fim_middle>"),
        (DEEPSEEK, "{0}{p}{1}{s}{2}"),
        (["▁<PRE>", "▁<SUF>", "▁<MID>"], "▁<PRE> {p}▁<SUF>{s}▁<MID>"),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX]{s}[PREFIX] {p}"),
    ],
    ids=["Qwen", "StarCoder", "DeepSeek", "Code Llama", "Codestral"],
)
def test_a_prompt_follows_its_models_recipe(write_pieces, markers, recipe):
    tokenizer, folder = load(write_pieces, markers)
    expected = AutoTokenizer.from_pretrained(folder).encode(recipe.format(*markers, p=PREFIX, s=SUFFIX))
    infill = Infill(tokenizer, "suffix")
    assert infill.encode(PREFIX, SUFFIX, 99) == infill.fit(PREFIX, SUFFIX, 99)[0] == expected


def test_code_that_spells_a_marker_stays_text(qwen):
    code = json.dumps([*QWEN, "</s>", "<s><s>"])
    ids = Infill(qwen, "suffix").encode(code, code, 999)
    assert [token for token in qwen.convert_ids_to_tokens(ids) if token in qwen.added_ids] == ["<s>", *QWEN[:3]]
    assert spell(qwen, ids) == f"<s><|fim_prefix|>{code}<|fim_suffix|>{code}<|fim_middle|>"


@pytest.mark.parametrize("text", ["a " * 10**6, "<s>" * 10**6], ids=["words", "markers"])
def test_a_long_text_is_refused_or_cut_without_being_read(qwen, text, monkeypatch):
    calls, encode = [], qwen.encode
    monkeypatch.setattr(qwen, "encode", lambda *args, **options: calls.append(1) or encode(*args, **options))
    with pytest.raises(ContextLengthError, match="suffix"):
        Infill(qwen, "suffix").encode("a", text, 20)
    ids, is_cut = Infill(qwen, "suffix").fit(text, text, 20)
    assert (len(ids), is_cut) == (20, True) and len(calls) < 300


@pytest.mark.parametrize(
    ("prefix", "suffix", "kept"),
    [
        ("0123456789", "0123456789", ("456789", "01")),
        ("0", "0123456789", ("0", "0123456")),
        ("0123456789", "", ("23456789", "")),
    ],
)
def test_what_is_nearest_to_the_middle_is_kept(qwen, prefix, suffix, kept):
    ids, is_cut = Infill(qwen, "suffix").fit(prefix, suffix, 12)
    assert (spell(qwen, ids), is_cut) == ("<s><|fim_prefix|>{}<|fim_suffix|>{}<|fim_middle|>".format(*kept), True)


def test_the_last_files_that_fit_go_before_the_prefix(qwen, write_pieces):
    files, end = [File("1", "11"), File("2", "22")], "<|fim_prefix|>3<|fim_suffix|>4<|fim_middle|>"
    infill, start = Infill(qwen, "suffix"), "<s><|repo_name|>myproject\n"
    ids, is_cut = infill.fit("3", "4", 99, files)
    assert (spell(qwen, ids), is_cut) == (
        f"{start}<|file_sep|>1\n11<|file_sep|>2\n22<|file_sep|>filename\n{end}",
        False,
    )
    ids, is_cut = infill.fit("3", "4", len(ids) - 1, files)
    assert (spell(qwen, ids), is_cut) == (f"{start}<|file_sep|>2\n22<|file_sep|>filename\n{end}", True)
    plain, _ = load(write_pieces, QWEN[:3])
    assert spell(plain, Infill(plain, "suffix").fit("3", "4", 99, files[:1])[0]) == f"<s>\n\n--- snippet ---\n\n11{end}"


def test_the_markers_end_a_middle_unless_eos_is_ignored(qwen):
    for ignores, names in ((False, QWEN), (True, [])):
        Infill(qwen, "suffix").add_stops(params := SamplingParams(stop_token_ids=[7], ignore_eos=ignores))
        assert params.stop_token_ids == [7, *qwen.convert_tokens_to_ids(names)]


def test_a_model_without_the_tokens_is_refused(pieces):
    with pytest.raises(RequestError, match="suffix needs a model with fill-in-the-middle tokens"):
        Infill(pieces, "suffix")
