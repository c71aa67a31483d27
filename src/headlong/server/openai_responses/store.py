"""Finished responses, kept in memory for `previous_response_id` and for references to their items."""

import threading
from collections import Counter, defaultdict
from typing import NamedTuple

_OVERHEAD = 64  # bytes that a piece takes besides its text


class StoredResponse(NamedTuple):
    """As JSON. It holds its whole history, so that it outlives the responses before it."""

    response: bytes
    input: list[bytes]
    output: list[bytes]

    @property
    def size(self) -> int:
        return sum(len(piece) + _OVERHEAD for piece in (self.response, *self.input, *self.output))


class ResponseStore:
    """Each API key sees only its own. Safe to share between threads.

    When it is full, the key that holds the most loses its least recently used, so no key can flush out a smaller one.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._by_key: defaultdict[int | None, dict[str, tuple[StoredResponse, int]]] = defaultdict(dict)
        self._sizes: Counter[int | None] = Counter()

    def put(self, key_id: int | None, id: str, stored: StoredResponse) -> bool:
        """Returns whether there was room for it."""
        if (size := stored.size) > self._max_bytes:
            return False
        with self._lock:
            self._by_key[key_id][id] = stored, size
            self._sizes[key_id] += size
            while self._sizes.total() > self._max_bytes:
                [(largest, _)] = self._sizes.most_common(1)
                self._remove(largest, next(iter(self._by_key[largest])))
            return id in self._by_key[key_id]

    def get(self, key_id: int | None, id: str) -> StoredResponse | None:
        with self._lock:
            if (found := self._by_key[key_id].pop(id, None)) is None:
                return None
            self._by_key[key_id][id] = found  # now the most recent
            return found[0]

    def delete(self, key_id: int | None, id: str) -> None:
        with self._lock:
            if id in self._by_key[key_id]:
                self._remove(key_id, id)

    def _remove(self, key_id: int | None, id: str) -> None:
        self._sizes[key_id] -= self._by_key[key_id].pop(id)[1]


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id says where it is stored."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def locate_item(id: str) -> tuple[str, int]:
    """The response and the index that `item_id` was given. For any other text, a response that does not exist."""
    match id.split("_", 3):
        case [_, response, index] if index.isdecimal() and len(index) < 10:
            return f"resp_{response}", int(index)
    return "", 0
