"""What a model's configs say of generating: where it ends, how to sample, and how an encoder-decoder starts."""

from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec

from headlong.models.files import exists, read_json, source_of
from headlong.types.errors import ModelError
from headlong.types.sampling import MAX_FORCED

Id: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
_SAMPLING_COUNTS = ("max_new_tokens", "top_k", "no_repeat_ngram_size")
_SAMPLING_NUMBERS = ("temperature", "top_p", "min_p", "typical_p", "repetition_penalty")


class Conventions(msgspec.Struct, frozen=True, kw_only=True):
    decoder_start_token_id: Id
    forced_bos_token_id: Id | None = None
    forced_eos_token_id: Id | None = None
    forced_decoder_ids: Annotated[list[tuple[Id, Id | None]], msgspec.Meta(max_length=MAX_FORCED - 3)] = []
    suppress_tokens: list[Id] = []
    begin_suppress_tokens: list[Id] = []
    no_timestamps_token_id: Id | None = None
    max_initial_timestamp_index: Id = 2**20
    lang_to_id: dict[str, Id] = {}
    task_to_id: dict[str, Id] = {}
    language: str | None = None
    task: str | None = None


def read_eos_ids(folder: Path) -> frozenset[int]:
    """Every EOS id that either config names. Chat models often list their end-of-turn token in only one."""
    eos_ids: set[int] = set()
    for path in (folder / _CONFIG, folder / _GENERATION_CONFIG):
        config = read_json(path) if exists(path) else {}
        text = config.get("text_config")  # of a multimodal model
        value = ((text if isinstance(text, dict) else {}) | config).get("eos_token_id")
        ids = [id for id in (value if isinstance(value, list) else [value]) if id is not None]
        if any(type(id) is not int for id in ids):
            raise ModelError(f"eos_token_id in {path} must be an integer or a list of integers, not {value!r}")
        eos_ids.update(id for id in ids if id >= 0)  # Some configs write -1 for "none".
    return frozenset(eos_ids)


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """What the model's makers recommend, as fields of `SamplingParams`."""
    path = folder / _GENERATION_CONFIG
    config = read_json(path) if exists(path) else {}
    defaults = {}
    for name in (*_SAMPLING_COUNTS, *_SAMPLING_NUMBERS):
        if (value := config.get(name)) is None:
            continue
        if type(value) is not int and (type(value) is not float or name in _SAMPLING_COUNTS):
            kind = "an integer" if name in _SAMPLING_COUNTS else "a number"
            raise ModelError(f"{name} in {path} must be {kind}, not {value!r}")
        defaults["max_tokens" if name == "max_new_tokens" else name] = value
    return defaults | {"temperature": 0} if config.get("do_sample") is False else defaults


def read_conventions(folder: Path, vocab_size: int) -> Conventions:
    """As in transformers, config.json counts only where there is no generation_config.json."""
    config, path = read_json(folder / _CONFIG), folder / _GENERATION_CONFIG
    raw = read_json(path) if exists(path) else config
    starts = [each.get(name) for name in ("decoder_start_token_id", "bos_token_id") for each in (raw, config)]
    raw = raw | {"decoder_start_token_id": next((id for id in starts if id is not None), None)}
    name = source_of(path if exists(path) else folder / _CONFIG)
    try:
        found = msgspec.convert({key: value for key, value in raw.items() if value is not None}, Conventions)
    except msgspec.ValidationError as error:
        raise ModelError(f"{name} has a setting that is not supported: {error}") from None
    needed: dict[str, list[int | None]] = {
        "decoder_start_token_id": [found.decoder_start_token_id],
        "forced_bos_token_id": [found.forced_bos_token_id],
        "forced_eos_token_id": [found.forced_eos_token_id],
        "forced_decoder_ids": [id for _, id in found.forced_decoder_ids],
        "no_timestamps_token_id": [found.no_timestamps_token_id],
        "lang_to_id": [*found.lang_to_id.values()],
        "task_to_id": [*found.task_to_id.values()],
    }
    for setting, ids in needed.items():
        if (id := max(filter(None, ids), default=0)) >= vocab_size:
            raise ModelError(f"{name} has the token {id} in {setting}, outside the vocabulary of {vocab_size}")
    if found.no_timestamps_token_id == vocab_size - 1:
        raise ModelError(f"{name} has a no_timestamps_token_id that leaves the timestamps outside the vocabulary")
    return found
