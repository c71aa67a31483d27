"""The bytes that a token stands for.

A `tokenizers` decoder yields only text, in which part of a character is already U+FFFD. With bytes, decoding is
concatenation, and so can be streamed exactly.
"""

import json
import re
from typing import Any

import tokenizers

# Byte-level BPE writes a printable byte as itself, and the others, in order, as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)).difference(_PRINTABLE)))
}
_NON_ASCII_BYTE_TOKEN = re.compile(r"<0x([89A-Fa-f][0-9A-Fa-f])>")


class Speller:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        decoder = backend.decoder
        steps = _step_names(json.loads(decoder.__getstate__())) if decoder else set()
        self._byte_level = "ByteLevel" in steps
        self._byte_fallback = "ByteFallback" in steps
        self.is_metaspace = "Metaspace" in steps
        self._join = decoder.decode if decoder else " ".join
        self._added = {token.content for token in backend.get_added_tokens_decoder().values()}

    def spell(self, token: str, *, first: bool) -> bytes:
        """`first` says that the token opens the text, where sentencepiece drops a leading space."""
        if self._byte_level:
            if token in self._added or not BYTE_OF_CHAR.keys() >= set(token):
                return token.encode()
            return bytes(BYTE_OF_CHAR[char] for char in token)
        if self._byte_fallback and (match := _NON_ASCII_BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])

        # Decoders treat both ends of a text specially, so see what this one makes of the token between plain letters.
        before = [] if first else ["a"]
        after = self._join(["a", "a"]).removeprefix("a")
        text: str = self._join([*before, token, "a"])
        return text[len(before) :].removesuffix(after).encode()


def _step_names(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_step_names, decoder.get("decoders", ())))
