"""Tokenizes a text or a pair for an embedder, a reranker or a classifier, as sentence-transformers does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.errors import ContextLengthError


class PooledText(NamedTuple):
    tokens: list[int]
    second_segment: int = 0  # the index from which its tokens have the type 1, or 0


@dataclass(frozen=True)
class TextFitter:
    """Special tokens are never cut."""

    tokenizer: Tokenizer
    limit: int  # the most tokens in a result
    truncates: bool
    keeps_end: bool = False
    add_special_tokens: bool = True

    @property
    def has_pair_template(self) -> bool:
        """Whether the chat template is a reranker's, with the roles query and document."""
        template = self.tokenizer.chat_template
        source = template.source(tools=False) if template.has_source(tools=False) else ""
        return all(f'"{role}"' in source or f"'{role}'" in source for role in ("query", "document"))

    def encode(self, text: str) -> PooledText:
        ids = self._read(text)
        before, after = self.tokenizer.frame_of(ids) if self.add_special_tokens else ([], [])
        return PooledText(before + self._cut(ids, self._room(len(ids), len(before) + len(after))) + after)

    def encode_pair(self, first: str, second: str) -> PooledText:
        """Truncation takes from the longer text, until both are as long."""
        a, b = self._read(first), self._read(second)
        before, between, after, types = self.tokenizer.pair_frame
        room = self._room(len(a) + len(b), len(before) + len(between) + len(after))
        shorter = min(len(a), len(b), room // 2)
        counts = (shorter, room - shorter) if len(a) <= len(b) else (room - shorter, shorter)
        a, b = self._cut(a, counts[0]), self._cut(b, counts[1])
        second_segment = len(before) + len(a) + types.index(1) if 1 in types else 0
        return PooledText([*before, *a, *between, *b, *after], second_segment)

    def encode_chat(self, by_role: Mapping[str, str], variables: Mapping[str, Any]) -> PooledText:
        """Messages, through the chat template. Truncation cuts the last."""
        *others, (role, document) = by_role.items()
        kept = self._read(document)
        if self.truncates and len(kept) > self.limit:
            document = self.tokenizer.decode(kept := self._cut(kept, self.limit), skip_special_tokens=False)
        while True:
            messages = [{"role": own, "content": text} for own, text in (*others, (role, document))]
            ids = self._read(self.tokenizer.chat_template.render(messages, variables))
            if (excess := len(ids) - self.limit) <= 0:
                return PooledText(ids)
            if not self.truncates or excess > len(kept):
                raise self._too_long(len(ids))
            document = self.tokenizer.decode(kept := self._cut(kept, len(kept) - excess), skip_special_tokens=False)

    def shorten(self, text: str, count: int) -> str:
        """The text of its first `count` tokens."""
        segments = self.tokenizer.encode_with_offsets(text, add_special_tokens=False)
        for segment in segments:
            if count < len(segment.ids):
                return text[: segment.starts[count]]
            count -= len(segment.ids)
        return text

    def _read(self, text: str) -> list[int]:
        try:
            limit = None if self.truncates else self.limit
            return self.tokenizer.encode(text, add_special_tokens=False, limit=limit)
        except ContextLengthError:
            raise self._too_long(None) from None

    def _room(self, count: int, num_special: int) -> int:
        if count + num_special > self.limit and (not self.truncates or num_special >= self.limit):
            raise self._too_long(count + num_special)
        return self.limit - num_special

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self.keeps_end else ids[:count]

    def _too_long(self, count: int | None) -> ContextLengthError:
        return too_long(count, self.limit, truncates=self.truncates)


def too_long(count: int | None, limit: int, *, truncates: bool = False) -> ContextLengthError:
    if truncates:
        return ContextLengthError("prompt", f"cannot be cut to {limit} tokens, which leave no room for its text")
    amount = f"more than {limit}" if count is None else count
    return ContextLengthError.of("prompt", f"has {amount} tokens; truncate_prompt_tokens=-1 would cut it", limit)
