"""Which adapters are on the device."""

from collections import Counter, OrderedDict

from headlong.types.adapters import Adapter


class AdapterPlaces:
    """A running sequence holds its adapter's place. A key of None stands for no adapter, which needs none."""

    def __init__(self, num_places: int) -> None:
        self.in_host: dict[bytes, Adapter] = {}  # the interface bounds this, and keeps in it what open jobs name
        self._free = list(reversed(range(num_places)))
        self._place_of: dict[bytes, int] = {}
        self._holders: Counter[bytes] = Counter()
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # least recently used first
        self._unsent: set[bytes] = set()

    def has_room(self, key: bytes | None) -> bool:
        return key is None or key in self._place_of or bool(self._free or self._idle)

    def hold(self, key: bytes | None) -> None:
        if key is None:
            return
        if key not in self._place_of:
            if not self._free:
                evicted, _ = self._idle.popitem(last=False)
                self._unsent.discard(evicted)
                self._free.append(self._place_of.pop(evicted))
            self._place_of[key] = self._free.pop()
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

    def send(self, key: bytes | None, loads: list[tuple[int, Adapter]]) -> int:
        """Returns a held adapter's place, or -1 for none. If it is not there yet, adds it to a plan's `loads`."""
        if key is None:
            return -1
        if key in self._unsent:
            self._unsent.remove(key)
            loads.append((self._place_of[key], self.in_host[key]))
        return self._place_of[key]
