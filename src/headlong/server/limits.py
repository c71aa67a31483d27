"""What a remote caller may ask for. These are checked before any work is done on a request."""

import dataclasses
from typing import NamedTuple

import msgspec

from headlong.inputs.text.messages import is_shallow
from headlong.server.body import Json
from headlong.server.errors import BodyError
from headlong.server.options import ServerOptions
from headlong.types.errors import ContextLengthError, RequestError
from headlong.types.requests import GRAMMAR_FIELDS, Request, SamplingParams
from headlong.types.sampling import MAX_LOGPROBS

_MAX_OBJECTS = 2**19  # once decoded, each takes 60 bytes or more, though `[]` takes two in a body
_MAX_VALUES = 2**21
_SLICE = 2**16  # bytes; other threads run between two of them


class _Prompt(msgspec.Struct):
    prompt: msgspec.Raw = msgspec.Raw()
    truncate_prompt_tokens: float | None = None


class ReadBack(NamedTuple):
    """How many prompt tokens and alternatives a reply echoes or scores, and the field that asks for them."""

    field: str = "prompt"
    size: int = 0

    @classmethod
    def of(cls, num_tokens: int, **copies: int) -> "ReadBack":
        """`copies` has each field's entries for one token. The one with the most is named."""
        return cls(max(copies, key=copies.__getitem__), num_tokens * sum(copies.values()))


def entries_per_token(alternatives: int | None) -> int:
    """The log-prob entries for one token. A count that is out of range is left for the engine to refuse."""
    return 0 if alternatives is None else 1 + min(max(alternatives, 0), MAX_LOGPROBS)


def decode_body(body: bytes, max_nesting: int) -> Json:
    check_values(body)
    try:
        values = msgspec.json.decode(body, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BodyError(f"the body must be a JSON object: {error}") from None
    except RecursionError:
        values = None
    if values is None or (body.count(b"{") + body.count(b"[") > max_nesting and not is_shallow(values, max_nesting)):
        raise BodyError(f"the body is nested more than {max_nesting} deep")
    return values


def check_values(body: bytes) -> None:
    """Limits the number of JSON values before decoding, which takes up to 30 times the size and holds the GIL."""
    if len(body) <= _MAX_OBJECTS:
        return
    most_values = max(_MAX_VALUES, len(body) // 4)  # real ids and floats are longer, whatever `max_body_bytes` is
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"")  # each quote that is left opens or closes a string
    quotes = brackets = commas = 0
    for start in range(0, len(plain), _SLICE):
        pieces = plain[start : start + _SLICE].split(b'"')
        outside = b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        brackets += outside.count(b"{") + outside.count(b"[")
        commas += outside.count(b",")
        if brackets + quotes // 2 > _MAX_OBJECTS:
            raise BodyError(f"the body has too many objects, lists and strings, and the limit is {_MAX_OBJECTS}")
        if commas >= most_values:
            raise BodyError(f"the body has too many values, and the limit is {most_values}")


def check_prompt_ids(body: bytes, context: int) -> None:
    """Refuses, without decoding them, ids that are too many for each of their lists to fit in the context."""
    try:
        given = msgspec.json.decode(body, type=_Prompt)
    except (ValueError, RecursionError):  # `decode_body` says what is wrong
        return
    if given.truncate_prompt_tokens is None and b'"' not in (ids := bytes(given.prompt)):
        num_prompts = max(ids.count(b"[") - 1, 1)
        if ids.count(b",") >= num_prompts * context:
            raise ContextLengthError.of("prompt", f"has more than {context} tokens", context)


def check_request(request: Request, num_prompts: int, options: ServerOptions) -> None:
    """Checks a request, which will run once for each prompt, against the server's limits."""
    params = request.params
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    sizes = [
        ("prompt", num_prompts, "lists {} prompts", options.max_prompts),
        ("n", params.n, "is {}", options.max_n),
        ("best_of", params.best_of or 1, "is {}", options.max_n),
        ("beam_width", params.beam_width, "is {}", options.max_beam_width),
        ("prompt", num_prompts * _width(params), "comes to {} samples or beams", options.max_sequences),
        ("stop", len(stops), "lists {} strings", options.max_stop_sequences),
        ("stop", max(map(len, stops), default=0), "has a string of {} characters", options.max_stop_length),
    ]
    for field in GRAMMAR_FIELDS:
        if (value := getattr(params, field)) is not None:
            sizes.append((field, len(msgspec.json.encode(value)), "takes {} bytes", options.max_grammar_bytes))
    for field, size, wording, limit in sizes:
        if size > limit:
            raise RequestError(field, f"{wording.format(size)}, and the limit is {limit}")
    for settings in (params, request) if num_prompts > 1 else ():
        _check_copies(settings, num_prompts, options.max_body_bytes)


def _check_copies(settings: SamplingParams | Request, num_prompts: int, limit: int) -> None:
    """The engine keeps a call's settings once for each prompt, so a large table or bias counts that often."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, str | list | dict) and (size := len(msgspec.json.encode(value))) * num_prompts > limit:
            raise RequestError(
                field.name,
                f"takes {size} bytes for each of {num_prompts} prompts, and the limit is {limit} in all; "
                "send fewer prompts at once",
            )


def fit_reply(params: SamplingParams, num_prompts: int, read_back: ReadBack, room: int, limit: int) -> int | None:
    """Returns the `max_tokens` to use: one that is unset becomes as many as the reply may hold.

    `room` is the most tokens that the context leaves any of the outputs. With log-probs, prompts must be token ids.
    """
    per_step = num_prompts * _width(params) * entries_per_token(params.logprobs)
    least = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
    if (count := read_back.size + per_step * min(least, room)) > limit:
        raise RequestError(
            read_back.field if 2 * read_back.size >= count else "logprobs",
            f"makes a reply of up to {count} tokens and alternatives, and the limit is {limit} (--max-reply-tokens); "
            "ask for fewer prompts, choices, tokens or alternatives",
        )
    if params.max_tokens is None and read_back.size + per_step * room > limit:
        return (limit - read_back.size) // per_step
    return params.max_tokens


def _width(params: SamplingParams) -> int:
    return max(params.n, params.best_of or 1, params.beam_width)
