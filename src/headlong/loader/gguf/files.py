"""Presents a GGUF file as a folder whose config and tokenizer files are built from its header."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from headlong.loader.gguf.config import make_config
from headlong.loader.gguf.header import GgufHeader, read_header
from headlong.loader.gguf.settings import Json
from headlong.loader.gguf.vocabulary import GgufVocabulary, has_vocabulary

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


def holds(model: Path, name: str) -> bool:
    header = read_header(model)
    if name.startswith("tokenizer"):
        return name in _MAKERS and has_vocabulary(header)
    return name in _MAKERS


def make_text(model: Path, name: str) -> str:
    return msgspec.json.encode(_MAKERS[name](read_header(model))).decode()


def _make_generation_config(header: GgufHeader) -> Json:
    config: Json = {"top_k": header.find("general.sampling.top_k", int)}
    for key, name in _SAMPLING.items():
        if (value := header.find(f"general.sampling.{key}", float)) is not None:
            config[name] = round(value, 6)  # as it was written, before float32
    config["suppress_tokens"] = header.find("tokenizer.ggml.suppress_tokens", list[int])
    return config | {"eos_token_id": GgufVocabulary(header).eos_ids if has_vocabulary(header) else None}


_MAKERS: dict[str, Callable[[GgufHeader], Json]] = {
    "config.json": make_config,
    "generation_config.json": _make_generation_config,
    "tokenizer.json": lambda header: GgufVocabulary(header).make_tokenizer(),
    "tokenizer_config.json": lambda header: GgufVocabulary(header).make_config(),
}
