"""Where in a text each of its tokens lies."""

import itertools

from msgspec import Struct

from headlong.text.tokenizer import Tokenizer


class Span(Struct, frozen=True, gc=False):
    """Offsets count UTF-8 bytes. Tokens that share a character each cover all of it; an added BOS covers nothing."""

    id: int
    text: str
    start: int
    stop: int


def locate_tokens(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[Span]:
    bytes_before = list(itertools.accumulate((len(character.encode()) for character in text), initial=0))
    return [
        Span(id, text[start:stop], bytes_before[start], bytes_before[stop])
        for id, (start, stop) in tokenizer.encode_with_offsets(text, add_special_tokens=add_special_tokens)
    ]
