"""What generation_config.json says of how an encoder-decoder's output starts and ends."""

from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec

from headlong.models.files import read_json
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


def read_conventions(folder: Path, vocab_size: int) -> Conventions:
    """As in transformers, config.json counts only where there is no generation_config.json."""
    config, path = read_json(folder / "config.json"), folder / "generation_config.json"
    raw = read_json(path) if path.exists() else config
    starts = [each.get(name) for name in ("decoder_start_token_id", "bos_token_id") for each in (raw, config)]
    raw = raw | {"decoder_start_token_id": next((id for id in starts if id is not None), None)}
    name = path if path.exists() else folder / "config.json"
    try:
        found = msgspec.convert({key: value for key, value in raw.items() if value is not None}, Conventions)
    except msgspec.ValidationError as error:
        raise ModelError(f"{name} has a setting that is not supported: {error}") from None
    needed = [found.decoder_start_token_id, found.forced_bos_token_id, found.forced_eos_token_id]
    needed += [id for _, id in found.forced_decoder_ids]
    if found.no_timestamps_token_id is not None:
        needed.append(found.no_timestamps_token_id + 1)
    if any(id is not None and id >= vocab_size for id in needed):
        raise ModelError(f"{name} has a start, forced or timestamp token outside the vocabulary of {vocab_size}")
    return found
