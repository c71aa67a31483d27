"""What a remote caller may ask for. These are checked before any work is done on a request."""

from collections.abc import Sequence
from typing import Any

import msgspec

from headlong.server.errors import BodyError
from headlong.server.options import ServerOptions
from headlong.types.errors import RequestError
from headlong.types.requests import GRAMMAR_FIELDS, Request


def check_nesting(value: Any, limit: int) -> None:
    level = [value]
    for _ in range(limit):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise BodyError(f"the body is nested more than {limit} deep")


def check_requests(requests: Sequence[Request], options: ServerOptions) -> None:
    """The requests of one call, which differ only in their prompts."""
    params = requests[0].params
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    width = max(params.n, params.best_of or 1, params.beam_width)
    sizes = [
        ("prompt", len(requests), "lists {} prompts", options.max_prompts),
        ("n", params.n, "is {}", options.max_n),
        ("best_of", params.best_of or 1, "is {}", options.max_n),
        ("beam_width", params.beam_width, "is {}", options.max_beam_width),
        ("prompt", len(requests) * width, "comes to {} samples or beams", options.max_sequences),
        ("stop", len(stops), "lists {} strings", options.max_stop_sequences),
        ("stop", max(map(len, stops), default=0), "has a string of {} characters", options.max_stop_length),
    ]
    for field in GRAMMAR_FIELDS:
        if (value := getattr(params, field)) is not None:
            sizes.append((field, len(msgspec.json.encode(value)), "takes {} bytes", options.max_grammar_bytes))
    for field, size, wording, limit in sizes:
        if size > limit:
            raise RequestError(field, f"{wording.format(size)}, and the limit is {limit}")
