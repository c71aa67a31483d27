"""A file that is damaged or of another kind is refused by name."""

import contextlib
import random

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from headlong import ModelError
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.loader.checkpoint import GgufCheckpoint
from headlong.loader.config import read_config
from headlong.loader.gguf.header import read_header
from tests.models.gguf_files import BYTE_VOCABULARY, convert, random_blocks, write
from tests.models.oracle import assert_refused

ONES = np.ones(8, np.float32)


@pytest.fixture
def save(tiny_model, tmp_path):
    """Writes the tiny Llama with some changes. A tensor of None is left out."""

    def save(values=None, tensors=None, **splitting):
        usual_values, usual_tensors = convert(tiny_model)
        kept = {name: x for name, x in (usual_tensors | (tensors or {})).items() if x is not None}
        return write(tmp_path / "model.gguf", usual_values | BYTE_VOCABULARY | (values or {}), kept, **splitting)

    return save


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"general.architecture": "bert", "tokenizer.ggml.model": "bert"}, "architecture 'bert'"),
        ({"general.type": "adapter"}, "general.type 'adapter'"),
        ({"general.alignment": 24}, "general.alignment"),
        ({"llama.embedding_length": None}, "llama.embedding_length is missing"),
        ({"llama.attention.head_count": [4, 2]}, "llama.attention.head_count differs between layers"),
        ({"llama.attention.head_count": 0}, "must be positive"),
        ({"llama.block_count": 2**30}, "llama.block_count"),
        ({"llama.block_count": 1}, "no place for 9 tensors, such as blk.1."),
        ({"llama.feed_forward_length": 96}, "blk.0.ffn_gate.weight has the shape [112, 64]"),
        ({"llama.attention.causal": False}, "is_causal"),
        ({"llama.attention.temperature_scale": 0.1}, "temperature_scale"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor"),
        ({"llama.rope.scaling.type": "spiral"}, "'spiral'"),
        ({"llama.rope.scaling.type": "longrope"}, "rope_factors_short.weight is missing"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer 'rwkv'"),
        ({"tokenizer.ggml.pre": "bloom"}, "pre-tokenizer 'bloom'"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer 'default'"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type"),
        ({"tokenizer.ggml.tokens": ["a"] * 256}, "'a' twice"),
        ({"tokenizer.ggml.merges": ["no such"]}, "is damaged"),
        ({"tokenizer.ggml.model": "llama"}, "scores is missing"),
        (
            {
                "tokenizer.ggml.model": "t5",
                "tokenizer.ggml.scores": [0.0] * 256,
                "tokenizer.ggml.precompiled_charsmap": b"junk",
            },
            "precompiled_charsmap",
        ),
    ],
)
def test_settings(save, values, cause):
    assert_refused(save(values), cause)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"blk.0.ffn_up.weight": random_blocks((4, 256), Type.IQ3_S)}, "blk.0.ffn_up.weight is stored as IQ3_S"),
        ({"blk.0.ffn_up.weight": random_blocks((4, 256), Type.TQ2_0)}, "TQ2_0"),
        ({"blk.0.attn_sinks.weight": ONES}, "blk.0.attn_sinks.weight is not supported"),
        ({"blk.1.ffn_up.weight": None}, "up_proj.weight is missing"),
        ({"token_embd.weight": None}, "token_embd.weight is missing"),
        ({"rope_freqs.weight": ONES[:3]}, "8 values"),
    ],
)
def test_tensors(save, tensors, cause):
    assert_refused(save(tensors=tensors), cause)


@pytest.mark.parametrize(
    ("start", "replacement", "cause"),
    [
        (0, b"GGML", "not a GGUF file"),
        (4, b"\1\0\0\0", "version 1"),
        (4, b"\0\0\0\3", "big-endian"),
        (8, b"\xff" * 8, "runs past its end"),
        (24, b"\xff" * 8, "runs past its end"),
        (-12, b"\xe7\3\0\0", "the unknown type 999"),  # from the header's end: the last tensor's type and start
        (-8, bytes(8), "does not start where"),
    ],
)
def test_a_damaged_header(save, start, replacement, cause):
    path = save()
    data, start = bytearray(path.read_bytes()), start % read_header(path).size
    data[start : start + len(replacement)] = replacement
    (path := path.with_name("damaged.gguf")).write_bytes(data)
    assert_refused(path, cause)


def test_a_file_cut_short_anywhere(save, tmp_path):
    data, header_size = save().read_bytes(), read_header(tmp_path / "model.gguf").size
    for size in [*range(0, header_size, 41), header_size, len(data) // 2, len(data) - 1]:
        (path := tmp_path / "cut.gguf").write_bytes(data[:size])
        with pytest.raises(ModelError, match="truncated" if size else "not a GGUF file"):
            read_header(path)


def test_no_changed_byte_raises_another_error(save, tmp_path):
    data, header_size, draw = save().read_bytes(), read_header(tmp_path / "model.gguf").size, random.Random(0)
    for trial in range(400):
        at, path = draw.randrange(header_size), tmp_path / f"{trial}.gguf"
        path.write_bytes(data[:at] + bytes([draw.choice([0, 1, 0x7B, 0xFF])]) + data[at + 1 :])
        with contextlib.suppress(ModelError):
            read_config(path), GgufCheckpoint(path), Tokenizer.load(path)
        path.unlink()


def test_parts_that_are_missing_renamed_or_swapped(save, tmp_path):
    first = save(split_max_tensors=8)
    _, second, third = sorted(tmp_path.glob("*.gguf"))
    third.rename(second)
    assert_refused(first, f"{third.name} is missing")
    third.write_bytes(second.read_bytes())
    assert_refused(first, "is not part 2 of 3")
    assert_refused(first.rename(tmp_path / "model.gguf"), "one of 3 parts")
