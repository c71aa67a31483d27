"""What one line of input asks for."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec

from headlong.api.checks import brief
from headlong.cli.batch.lines import Format, Line
from headlong.text.tokenizer import Tokenizer
from headlong.types.errors import RequestError
from headlong.types.requests import Prompt, SamplingParams

Record: TypeAlias = dict[str, Any]

_SOURCES = ("prompt", "prompt_token_ids", "messages")
_SAMPLING_FIELDS = tuple(field.name for field in dataclasses.fields(SamplingParams))
_FIELDS = ("id", "model", *_SOURCES, "decoder_prompt", *_SAMPLING_FIELDS)
_PYTHON_ONLY = (
    "logits_processor",
    "apply_batched_logits_processor",
    "return_context_logits",
    "return_generation_logits",
    "return_encoder_output",
)


class Defaults(NamedTuple):
    """What the command line says."""

    model: str  # the name by which lines know it
    lora: str | None
    sampling: Record  # only the flags that were given


def parse_record(line: Line, format: Format) -> Record:
    if not line.is_text:
        raise RequestError("the line", "is not valid Unicode text; save the file as UTF-8")
    if format == "text":
        return {"prompt": line.text}
    try:
        record = msgspec.json.decode(line.text, type=Record)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError("the line", f"is not a JSON object: {error}{_excerpt(line, error)}") from None
    return tidy(record)


def tidy(record: Record) -> Record:
    """Exports from tables write null where a row has no value, and then 16.0 for that column's 16."""
    return {name: value if name == "id" else _whole(value) for name, value in record.items() if value is not None}


def read_params(record: Record, defaults: Defaults) -> SamplingParams:
    for name in record:
        if name in _PYTHON_ONLY and record[name] is not False:
            raise RequestError(name, "is supported only in Python, not in files")
        if name not in _FIELDS:
            close = difflib.get_close_matches(name.lower(), _FIELDS, n=1, cutoff=0.8)
            raise RequestError(
                repr(name), "is not a supported field" + (f"; did you mean {close[0]}?" if close else "")
            )
    return SamplingParams(**defaults.sampling | {name: record[name] for name in _SAMPLING_FIELDS if name in record})


def read_lora(record: Record, defaults: Defaults, registered: Sequence[str]) -> str | None:
    """Only a registered name gets through, since the engine would read any other string as a path."""
    if "model" not in record:
        return defaults.lora
    if record["model"] in registered:
        return str(record["model"])
    if record["model"] != defaults.model:
        raise RequestError(
            "model", f"must be {defaults.model} or a name in --lora-modules, not {brief(record['model'])}"
        )
    return None


def read_prompt(record: Record, get_tokenizer: Callable[[], Tokenizer]) -> Prompt:
    sources = [name for name in _SOURCES if name in record]
    if len(sources) != 1:
        raise RequestError("the line", "must have exactly one of prompt, prompt_token_ids and messages")
    [source] = sources
    if source == "messages":
        return get_tokenizer().encode_chat(record[source])
    if not isinstance(record[source], str if source == "prompt" else list):
        raise RequestError(source, "must be a string" if source == "prompt" else "must be a list of token ids")
    return {source: record[source]}


def _excerpt(line: Line, error: Exception) -> str:
    """Shows a NaN, a comment or whatever else is at the offset that the parser names."""
    if not (offset := re.search(r"\(byte (\d+)\)", str(error))):
        return ""
    return f", at {line.text.encode()[int(offset[1]) :][:20].decode(errors='ignore')!r}"


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return [_whole(item) if isinstance(item, float) else item for item in value]
    is_exact_integer = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_exact_integer else value
