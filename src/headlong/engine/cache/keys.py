"""The keys of prefix caching. A page's key covers all that shaped the page, and so identifies its whole prefix."""

import hashlib
from array import array

from headlong.engine.sequence import Sequence
from headlong.types.limits import Limits
from headlong.types.messages import EngineRequest


class PageKeys:
    def __init__(self, limits: Limits, reuse_prefixes: bool) -> None:
        self._limits, self._reuse_prefixes = limits, reuse_prefixes and not limits.max_packed_tokens

    def has_keys(self, sequence: Sequence) -> bool:
        """Samples and beams share pages even without prefix caching."""
        return self._reuse_prefixes or sequence.request.width > 1

    def extend(self, sequence: Sequence) -> list[bytes]:
        """A key for each full page of final tokens. Each hashes the previous key."""
        request, keys, size = sequence.request, sequence.page_keys, self._limits.page_size
        if not self.has_keys(sequence):
            return keys
        span = size + self._covers_next(request)
        for start in range(len(keys) * size, min(len(sequence.tokens), sequence.num_final) - span + 1, size):
            digest = hashlib.sha256(keys[-1] if keys else self.root(sequence))
            digest.update(array("i", sequence.tokens[start : start + span]))
            if extra_keys := _within(request.extra_keys, start, size):
                digest.update(repr(extra_keys).encode())
            if salts := _within(request.salts, start, span):
                digest.update(f"salts {salts}".encode())
            keys.append(digest.digest())
        return keys

    def root(self, sequence: Sequence) -> bytes:
        """A digest of what shapes every page of a sequence."""
        request = sequence.request
        scope = (
            sequence.short_rope,
            self._covers_next(request),
            request.adapter,
            request.source and (request.source.key, request.scope),  # a source is shared only whole
            None if self._reuse_prefixes else request.id,
        )
        return hashlib.sha256(repr(scope).encode()).digest()

    def _covers_next(self, request: EngineRequest) -> bool:
        """A learned drafter's KV cache entry depends on the next token, which for a beam the device does not know."""
        return self._limits.keys_cover_next and not request.beams


def _within(by_index: dict[int, bytes], start: int, count: int) -> list[tuple[int, bytes]]:
    return [(i, by_index[i]) for i in range(start, start + count) if i in by_index] if by_index else []
