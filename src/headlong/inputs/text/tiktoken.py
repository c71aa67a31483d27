"""Makes a tokenizer.json from Kimi's tiktoken.model, whose lines are each a token in base64 and its rank."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from headlong.inputs.text.spelling import BYTE_OF_CHAR
from headlong.loader.files import read_text
from headlong.loader.gguf.pre_tokenizers import PRE_TOKENIZERS
from headlong.types.errors import ModelError

# The file says neither how text is split nor which ids are special. That is known only for Kimi's tokenizer class.
KIMI_CLASS = "TikTokenTokenizer"
_RESERVED = 256  # ids after the file's own, for special tokens
_CHAR_OF_BYTE = {byte: char for char, byte in BYTE_OF_CHAR.items()}


def convert_tiktoken(path: Path, config: Mapping[str, Any]) -> str:
    """`config` is the tokenizer's, which names the special tokens."""
    ranks = _read_ranks(path)
    # tiktoken merges the pair whose result has the lowest rank, and on a tie the leftmost, which has merged further.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    [pattern] = PRE_TOKENIZERS["kimi-k2"].patterns
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    parts = {
        "added_tokens": _added_tokens(path.with_name("tokenizer_config.json"), config, len(ranks)),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": True},
        "decoder": byte_level,
    }
    return msgspec.json.encode(parts).decode()


def _read_ranks(path: Path) -> dict[str, int]:
    """By each token's byte-level spelling."""
    ranks = {}
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if fields := line.split():
            try:
                token, rank = fields
                ranks[base64.b64decode(token, validate=True).decode("latin-1").translate(_CHAR_OF_BYTE)] = int(rank)
            except ValueError:
                raise ModelError(f"{path} is damaged: line {number} is not a token in base64 and its rank") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= BYTE_OF_CHAR.keys():
        raise ModelError(f"{path} is damaged: it must have a token for every byte, and for each rank from 0 up")
    return ranks


def _added_tokens(place: Path, config: Mapping[str, Any], first: int) -> list[dict[str, Any]]:
    """Every reserved id is a token, so that those with names get the ids that the config gives them."""
    try:
        names = {int(id): token["content"] for id, token in (config.get("added_tokens_decoder") or {}).items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{place} has a malformed token: {error!r}") from None
    ids = range(first, first + _RESERVED + sum(id >= first + _RESERVED for id in names))
    if stray := [id for id in names if id not in ids]:
        raise ModelError(f"{place} adds a token with the id {stray[0]}, but those of its tiktoken.model end at {first}")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": id, "content": names.get(id, f"<|reserved_token_{id}|>"), "special": id not in names} | flags
        for id in ids
    ]
