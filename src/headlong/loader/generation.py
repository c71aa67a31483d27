"""The generation config: EOS tokens, sampling defaults, and how an encoder-decoder's output starts."""

import difflib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from headlong.loader.files import exists, parse_settings, read_json, read_optional_json, source_of
from headlong.types.conventions import Json, merge
from headlong.types.errors import ModelError, OptionError
from headlong.types.sampling import MAX_FORCED

logger = logging.getLogger(__name__)

Id: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
_NUMBER, _INTEGER = (float, "a number"), (int, "an integer")
_Words: TypeAlias = list[Annotated[list[Id], msgspec.Meta(min_length=1)]]
_SETTINGS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p", "length_penalty"), _NUMBER),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), _NUMBER),
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "max_length", "min_length"), _INTEGER),
    **dict.fromkeys(("top_k", "no_repeat_ngram_size", "num_beams", "thinking_token_budget"), _INTEGER),
    "early_stopping": (bool | Literal["never"], 'true, false or "never"'),
    "stop_strings": (str | list[str], "a list of strings"),
    "suppress_tokens": (list[int], "a list of token ids"),
    "bad_words_ids": (_Words, "a list of token sequences"),
    "sequence_bias": (list[tuple[list[Id], float]], "a list of token sequences, each with its bias"),
}
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_beams": "beam_width",
    "stop_strings": "stop",
    "bad_words_ids": "bad_words",
}
# Settings that transformers follows and we do not, each with its neutral value.
_NOT_FOLLOWED = {
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty", "num_beam_groups"), 1),
    **dict.fromkeys(("top_h", "exponential_decay_length_penalty", "force_words_ids", "dola_layers"), None),
    **dict.fromkeys(("sequence_bias", "begin_suppress_tokens", "forced_bos_token_id"), None),
}
_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")


class Conventions(msgspec.Struct, frozen=True, kw_only=True):
    """The start, forced and suppressed tokens of an encoder-decoder's output."""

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


def read_eos_ids(folder: Path, hf_overrides: Json | None = None, overrides: Json | None = None) -> frozenset[int]:
    """Every EOS id that either config names. Chat models often list their end-of-turn token in only one."""
    eos_ids: set[int] = set()
    for path, changes in (folder / _CONFIG, hf_overrides), (folder / _GENERATION_CONFIG, overrides):
        config = merge(read_optional_json(path), changes or {})
        text = config.get("text_config") or config.get("llm_config")  # of a multimodal model
        value = ((text if isinstance(text, dict) else {}) | config).get("eos_token_id")
        ids = [id for id in (value if isinstance(value, list) else [value]) if id is not None]
        if any(type(id) is not int for id in ids):
            raise ModelError(f"eos_token_id in {path} must be an integer or a list of integers, not {value!r}")
        eos_ids.update(id for id in ids if id >= 0)  # Some configs write -1 for "none".
    return frozenset(eos_ids)


def read_overrides(given: Mapping[str, Any]) -> Json:
    """Checks the option `override_generation_config`, which may also use the names of `SamplingParams`."""
    theirs = {ours: name for name, ours in _RENAMED.items() if name != "bad_words_ids"}
    overrides = {theirs.get(name, name): value for name, value in given.items()}
    for name, value in overrides.items():
        if name not in (*_SETTINGS, "do_sample", "eos_token_id", "pad_token_id", "bos_token_id"):
            close = difflib.get_close_matches(name, _SETTINGS, n=1, cutoff=0.8)
            advice = f"did you mean {close[0]}?" if close else "set it in each request"
            raise OptionError(f"override_generation_config cannot set {name}; {advice}")
        if name in _SETTINGS and value is not None:
            _read_setting("override_generation_config", name, value)
    if overrides.keys() & _FOR_SAMPLING:  # or the model's choice of a greedy or a beam search would undo them
        overrides = {"do_sample": None, "num_beams": None} | overrides
    return overrides


def read_sampling_defaults(
    folder: Path | None, overrides: Json | None = None, *, encoder_decoder: bool = False
) -> dict[str, Any]:
    """What the model's makers recommend, as fields of `SamplingParams`. Without a folder, only `overrides` count."""
    path = (folder or Path()) / _GENERATION_CONFIG
    config = (read_optional_json(path) if folder else {}) | (overrides or {})
    config = {name: value for name, value in config.items() if value is not None}
    found = {_RENAMED.get(name, name): _read_setting(path, name, config[name]) for name in _SETTINGS if name in config}
    lengths = {f"{bound}_tokens": found.pop(f"{bound}_length", 0) for bound in ("min", "max")}
    suppressed, biases = found.pop("suppress_tokens", []), found.pop("sequence_bias", [])
    if encoder_decoder:  # its lengths count only the start token besides the output, and `Conventions` has the rest
        found = {name: length - 1 for name, length in lengths.items() if length > 1} | found
        config = {name: value for name, value in config.items() if name not in Conventions.__struct_fields__}
    elif suppressed:
        found["bad_words"] = [*found.get("bad_words", []), *([id] for id in suppressed if id >= 0)]
    if biases and all(len(tokens) == 1 for tokens, _ in biases):
        found["logit_bias"] = {token: bias for [token], bias in biases}
        del config["sequence_bias"]

    unused = [name for name, neutral in _NOT_FOLLOWED.items() if config.get(name) not in (None, [], neutral)]
    if found.get("beam_width", 1) > 1 and config.get("do_sample"):  # our beams do not sample
        unused.append("num_beams")
    if "num_beams" in unused or found.get("beam_width", 1) <= 1:
        found.pop("beam_width", None)
    if unused:
        logger.warning("These settings in %s are not followed: %s", source_of(path), ", ".join(unused))
    return found | {"temperature": 0} if config.get("do_sample") is False else found


def apply_defaults(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of `SamplingParams`: those that are `given`, and the model's `defaults` that do not contradict them."""
    defaults = dict(defaults)
    several = any(given.get(name) not in (None, 1) for name in ("n", "best_of"))
    if several or any(name in given for name in _FOR_SAMPLING):
        defaults.pop("beam_width", None)
    if (defaults | dict(given)).get("beam_width") not in (None, 1):
        defaults = {name: value for name, value in defaults.items() if name not in _FOR_SAMPLING}
    fields = defaults | dict(given)
    if isinstance(least := fields.get("min_tokens"), int) and isinstance(most := fields.get("max_tokens"), int):
        if "min_tokens" not in given:
            fields["min_tokens"] = max(min(least, most), 0)
        elif "max_tokens" not in given:
            fields["max_tokens"] = max(least, most)
    if "bad_words" in defaults and isinstance(own := given.get("bad_words"), list | tuple) and own:
        fields["bad_words"] = [*defaults["bad_words"], *own]
    return fields


def _read_setting(path: Path | str, name: str, value: Any) -> Any:
    kind, wording = _SETTINGS[name]
    try:
        return msgspec.convert(int(value) if isinstance(value, float) and value.is_integer() else value, kind)
    except msgspec.ValidationError:
        raise ModelError(f"{name} in {path} must be {wording}, not {str(value)[:100]}") from None


def read_conventions(folder: Path, vocab_size: int, adapter: Path | None = None) -> Conventions:
    """As in transformers, config.json counts only where there is no generation_config.json.

    An `adapter` is a folder whose generation_config.json overrides the model's, setting by setting.
    """
    config, path = read_json(folder / _CONFIG), folder / _GENERATION_CONFIG
    raw = read_json(path) if exists(path) else config
    if adapter:
        raw = raw | read_json(path := adapter / _GENERATION_CONFIG)
    starts = [each.get(name) for name in ("decoder_start_token_id", "bos_token_id") for each in (raw, config)]
    raw = raw | {"decoder_start_token_id": next((id for id in starts if id is not None), None)}
    name = source_of(path if exists(path) else folder / _CONFIG)
    found = parse_settings({key: value for key, value in raw.items() if value is not None}, Conventions, name)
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
