"""What a remote caller may ask for. These are checked before any work is done on a request."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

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


def entries_per_token(alternatives: int | None) -> int:
    """The log-prob entries for one token. A count that is out of range is left for the engine to refuse."""
    return 0 if alternatives is None else 1 + min(max(alternatives, 0), MAX_LOGPROBS)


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
    except (ValueError, RecursionError):  # `Fields.parse` says what is wrong
        return
    if given.truncate_prompt_tokens is None and b'"' not in (ids := bytes(given.prompt)):
        num_prompts = max(ids.count(b"[") - 1, 1)
        if ids.count(b",") >= num_prompts * context:
            raise ContextLengthError.of("prompt", f"has more than {context} tokens", context)


def check_nesting(value: Any, limit: int) -> None:
    level = [value]
    for _ in range(limit):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise BodyError(f"the body is nested more than {limit} deep")


def check_requests(requests: Sequence[Request], options: ServerOptions) -> None:
    """Checks the requests of one call, which differ only in their prompts, against the server's limits."""
    params = requests[0].params
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    sizes = [
        ("prompt", len(requests), "lists {} prompts", options.max_prompts),
        ("n", params.n, "is {}", options.max_n),
        ("best_of", params.best_of or 1, "is {}", options.max_n),
        ("beam_width", params.beam_width, "is {}", options.max_beam_width),
        ("prompt", len(requests) * _width(params), "comes to {} samples or beams", options.max_sequences),
        ("stop", len(stops), "lists {} strings", options.max_stop_sequences),
        ("stop", max(map(len, stops), default=0), "has a string of {} characters", options.max_stop_length),
    ]
    for field in GRAMMAR_FIELDS:
        if (value := getattr(params, field)) is not None:
            sizes.append((field, len(msgspec.json.encode(value)), "takes {} bytes", options.max_grammar_bytes))
    for field, size, wording, limit in sizes:
        if size > limit:
            raise RequestError(field, f"{wording.format(size)}, and the limit is {limit}")


def check_copies(settings: Mapping[str, Any], num_prompts: int, options: ServerOptions) -> None:
    """The engine keeps a call's settings once for each prompt, so a large table or bias counts that often."""
    for field, value in settings.items() if num_prompts > 1 else ():
        if (size := len(msgspec.json.encode(value))) * num_prompts > options.max_body_bytes:
            raise RequestError(
                field,
                f"takes {size} bytes for each of {num_prompts} prompts, and the limit is {options.max_body_bytes} "
                "in all; send fewer prompts at once",
            )


def fit_reply(requests: Sequence[Request], read_back: ReadBack, room: int, options: ServerOptions) -> int | None:
    """Returns the `max_tokens` to use: one that is unset becomes as many as the reply may hold.

    `room` is the most tokens that the context leaves any of the outputs. With log-probs, prompts must be token ids.
    """
    params, limit = requests[0].params, options.max_reply_tokens
    per_step = len(requests) * _width(params) * entries_per_token(params.logprobs)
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
