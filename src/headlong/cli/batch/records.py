"""What one line of input asks for."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec

from headlong.api.checks import brief
from headlong.api.frontend import Frontend
from headlong.cli.batch.fields import CHAT_FIELDS, FIELDS, SAMPLING_FIELDS, SOURCES, explain_unknown
from headlong.cli.batch.lines import Format, Line
from headlong.inputs.text.chat_prompt import ChatOptions
from headlong.inputs.text.fields import MAX_NAME, log_once
from headlong.types.errors import RequestError
from headlong.types.requests import Request

Record: TypeAlias = dict[str, Any]

_PYTHON_ONLY = (
    "logits_processor",
    "apply_batched_logits_processor",
    "return_context_logits",
    "return_generation_logits",
    "return_encoder_output",
    "output_kind",
)


class Defaults(NamedTuple):
    """What the command line says."""

    model: str  # the name by which lines know it
    lora: str | None
    sampling: Record  # only the flags that were given
    released: bool = False  # the output was begun by release 0.1.0, whose defaults it keeps


def parse_record(line: Line, format: Format) -> Record:
    if problem := line.encoding_problem:
        raise RequestError("the line", problem)
    if format == "text":
        return {"prompt": line.text}
    try:
        record = msgspec.json.decode(line.text, type=Record)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError("the line", f"is not a JSON object: {error}{_excerpt(line, error)}") from None
    return clean_record(record)


def clean_record(record: Record) -> Record:
    """Exports from tables write null where a row has no value, and then 16.0 for that column's 16."""
    return {name: value if name == "id" else _as_ints(value) for name, value in record.items() if value is not None}


def read_request(record: Record, defaults: Defaults, llm: Frontend) -> Request:
    """A line's fields override the flags, which override the generation config. A chat is tokenized here."""
    _check_names(record)
    lora = read_lora(record, defaults, llm.list_loras())
    given = defaults.sampling | {name: record[name] for name in SAMPLING_FIELDS if name in record}
    params = llm.get_default_sampling_params(lora, **given)
    sources = [name for name in SOURCES if name in record]
    if len(sources) != 1:
        raise RequestError("the line", "must have exactly one of prompt, prompt_token_ids and messages")
    [source] = sources
    options = _read_chat_options(record)
    if source == "messages":
        if defaults.released and not options:  # the release never continued a last assistant message
            options = {"add_generation_prompt": True}
        request = llm.chat_request(record[source], params, lora=lora, **options)
    elif options:
        raise RequestError(next(iter(options)), f"goes with messages, not with {source}")
    elif not isinstance(record[source], str if source == "prompt" else list):
        raise RequestError(source, "must be a string" if source == "prompt" else "must be a list of token ids")
    else:
        request = Request({source: record[source]}, params, lora=lora)
    request.decoder_prompt = record.get("decoder_prompt")
    request.fairness_key = "batch"  # lines then run in order, each with all of its samples
    return request


def _check_names(record: Record) -> None:
    for name in record:
        if name in _PYTHON_ONLY and record[name] is not False:
            raise RequestError(name, "is supported only in Python, not in files")
        if name not in FIELDS:
            if problem := explain_unknown(name):
                raise RequestError(repr(name[:MAX_NAME]), problem)
            log_once(name[:MAX_NAME])


def _read_chat_options(record: Record) -> Record:
    options = {name: record[name] for name in CHAT_FIELDS if name in record}
    for name, value in options.items():
        try:
            msgspec.convert({name: value}, ChatOptions)
        except msgspec.ValidationError as error:
            raise RequestError(name, f"is malformed: {error}") from None
    return options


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


def _excerpt(line: Line, error: Exception) -> str:
    """Shows a NaN, a comment or whatever else is at the offset that the parser names."""
    if not (offset := re.search(r"\(byte (\d+)\)", str(error))):
        return ""
    return f", at {line.text.encode()[int(offset[1]) :][:20].decode(errors='ignore')!r}"


def _as_ints(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_ints(item) if isinstance(item, float) else item for item in value]
    is_exact_integer = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_exact_integer else value
