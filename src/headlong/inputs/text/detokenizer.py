"""Incremental detokenization: tokens to text, one at a time."""

import codecs
import copy
from collections.abc import Container, Sequence
from typing import Self

from headlong.inputs.text.tokenizer import Tokenizer


class Detokenizer:
    """The pieces join to what the output adds to the decoded prompt. At most three bytes are ever held back.

    No byte of the prompt is given out, even if the prompt ends inside a character.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool, kept: Container[int] = ()
    ) -> None:
        """The special tokens in `kept` are shown in any case."""
        self._kept = kept
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # Sentencepiece drops the space that opens a text, but not one that follows the prompt.
        self._first = not any(map(self._is_shown, reversed(prompt)))

    def push(self, token_id: int) -> str:
        """Returns the characters that this token completes."""
        if not self._is_shown(token_id):
            return ""
        piece = self._tokenizer.token_bytes(token_id, first=self._first)
        self._first = False
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """Ends the output. An unfinished character comes out as U+FFFD."""
        return self._utf8.decode(b"", final=True)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._utf8 = copy.copy(self._utf8)
        return twin

    def _is_shown(self, token_id: int) -> bool:
        return token_id in self._kept or self._tokenizer.is_shown(
            token_id, skip_special_tokens=self._skip_special_tokens
        )
