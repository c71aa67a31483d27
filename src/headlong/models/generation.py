"""What generation_config.json says of how an encoder-decoder's output starts and ends."""

from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec

from headlong.models.files import exists, read_json, source_of
from headlong.types.errors import ModelError
from headlong.types.sampling import MAX_FORCED

Id: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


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


def read_conventions(folder: Path, vocab_size: int) -> Conventions:
    """As in transformers, config.json counts only where there is no generation_config.json."""
    config, path = read_json(folder / "config.json"), folder / "generation_config.json"
    raw = read_json(path) if exists(path) else config
    starts = [each.get(name) for name in ("decoder_start_token_id", "bos_token_id") for each in (raw, config)]
    raw = raw | {"decoder_start_token_id": next((id for id in starts if id is not None), None)}
    name = source_of(path if exists(path) else folder / "config.json")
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
