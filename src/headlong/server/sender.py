"""Who sent a request, which decides its prefix-cache salt and its priority."""

import hashlib
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from headlong.server.body import Fields
from headlong.types.errors import RequestError

FIELDS: dict[str, Any] = {
    "cache_salt": str,
    "extra_key": str,  # SGLang's second salt
    "user": str,
    "safety_identifier": str,
    "priority": float,
}
_PRIORITY_RANGE = 2**52  # within it, every integer has a float of its own between 0 and 1


@dataclass(frozen=True, kw_only=True)
class Sender:
    cache_salt: str | None = None
    extra_key: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    priority: float = 0  # as in vLLM: a whole number, and lower goes first

    @classmethod
    def take(cls, fields: Fields) -> Self:
        return cls(**fields.take_each(FIELDS))

    def salts(self, key_id: int | None, shared_prefix: int) -> str | dict[int, str]:
        """For `Request.cache_salt`. Users with one key and salt may share this many tokens at the prompt's start."""
        tenant = [key_id, self.cache_salt, self.extra_key]
        own = _digest([*tenant, self.user, self.safety_identifier])
        return {0: _digest(tenant), shared_prefix: own} if shared_prefix else own

    def engine_priority(self, *, allowed: bool) -> float:
        """For `Request.priority`, where higher goes first."""
        if self.priority and not allowed:
            raise RequestError("priority", "must be 0 unless the server runs with --scheduling-policy priority")
        if self.priority % 1:
            raise RequestError("priority", f"must be an integer, not {self.priority}; lower goes first")
        return 0.5 - min(max(self.priority, 1 - _PRIORITY_RANGE), _PRIORITY_RANGE - 1) / (2 * _PRIORITY_RANGE)


def _digest(values: list[Any]) -> str:
    """The encoding keeps ("ab", "c") apart from ("a", "bc"), and an absent value from an empty one."""
    return hashlib.sha256(msgspec.msgpack.encode(values)).hexdigest()
