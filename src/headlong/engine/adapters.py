"""Assigns LoRA adapters to the device's adapter slots, and evicts the least recently used."""

from collections import Counter, OrderedDict

from headlong.types.adapters import Adapter


class AdapterSlots:
    """A running sequence holds its adapter's slot. A key of None means no adapter, which needs no slot.

    Adapters' embeddings, LM heads and routed experts ("tables") lie outside the slots, within `max_table_values`.
    """

    def __init__(self, num_slots: int, max_table_values: int, in_host: dict[bytes, Adapter]) -> None:
        self.in_host = in_host  # the client bounds this, and keeps every open request's adapter in it
        self._free = list(reversed(range(num_slots)))
        self._slot_of: dict[bytes, int] = {}
        self._holders: Counter[bytes] = Counter()
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # least recently used first
        self._unsent: set[bytes] = set()
        self._max_table_values = max_table_values
        self._table_values: dict[bytes, int] = {}  # table sizes of the adapters that have a slot and any tables
        self._vacated: list[int] = []  # adapter slots whose tables the device has yet to free

    def has_room(self, key: bytes | None) -> bool:
        if key is None or key in self._slot_of:
            return True
        held = sum(size for other, size in self._table_values.items() if other not in self._idle)
        return bool(self._free or self._idle) and held + self._size_of(key) <= self._max_table_values

    def hold(self, key: bytes | None) -> None:
        if key is None:
            return
        if key not in self._slot_of:
            size = self._size_of(key)
            if not self._free:
                self._evict(next(iter(self._idle)))
            while sum(self._table_values.values()) + size > self._max_table_values:
                self._evict(next(other for other in self._idle if other in self._table_values))
            if size:
                self._table_values[key] = size
            self._slot_of[key] = self._free.pop()
            self._unsent.add(key)
        self._idle.pop(key, None)
        self._holders[key] += 1

    def release(self, key: bytes | None) -> None:
        if key is None:
            return
        self._holders[key] -= 1
        if not self._holders[key]:
            del self._holders[key]
            self._idle[key] = None

    def send(self, key: bytes | None, loads: list[tuple[int, Adapter | None]]) -> int:
        """Returns a held adapter's slot, or -1 for none. If it is not on the device yet, adds it to `loads`."""
        if key is None:
            return -1
        if key in self._unsent:
            self._unsent.remove(key)
            loads += [*((slot, None) for slot in self._vacated), (self._slot_of[key], self.in_host[key])]
            self._vacated.clear()
        return self._slot_of[key]

    def _size_of(self, key: bytes) -> int:
        return self.in_host[key].extra_values

    def _evict(self, key: bytes) -> None:
        del self._idle[key]
        self._unsent.discard(key)
        self._free.append(self._slot_of.pop(key))
        if self._table_values.pop(key, 0):
            self._vacated.append(self._free[-1])
