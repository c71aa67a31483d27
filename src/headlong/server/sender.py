"""Who sent a request, which decides its prefix-cache salt and its priority."""

import hashlib
from typing import Annotated, Any

import msgspec

from headlong.api.params import priority_from_rank
from headlong.server.body import Body, doc
from headlong.types.errors import RequestError


class Sender(Body):
    """The base of every body that generates."""

    cache_salt: Annotated[str | None, doc("Requests share cached pages only if these four fields agree")] = None
    extra_key: Annotated[str | None, doc("SGLang's second salt")] = None
    user: str | None = None
    safety_identifier: str | None = None
    priority: Annotated[float | None, doc("As in vLLM: a whole number, and lower goes first")] = None

    def salts(self, key_digest: bytes | None, shared_prefix: int) -> str | dict[int, str]:
        """For `Request.cache_salt`. Users with one key and salt may share this many tokens at the prompt's start."""
        tenant = [key_digest, self.cache_salt, self.extra_key]
        own = _digest([*tenant, self.user, self.safety_identifier])
        return {0: _digest(tenant), shared_prefix: own} if shared_prefix else own

    def engine_priority(self, *, allowed: bool) -> float:
        """For `Request.priority`, where higher goes first."""
        if (priority := self.priority or 0) and not allowed:
            raise RequestError("priority", "must be 0 unless the server runs with --scheduling-policy priority")
        return priority_from_rank(priority)


def _digest(values: list[Any]) -> str:
    """The encoding keeps ("ab", "c") apart from ("a", "bc"), and an absent value from an empty one."""
    return hashlib.sha256(msgspec.msgpack.encode(values)).hexdigest()
