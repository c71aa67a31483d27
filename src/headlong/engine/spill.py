"""Which evicted pages host memory holds."""

from collections import OrderedDict
from collections.abc import Container, Hashable

from headlong.types.steps import Transfer


class Spill:
    """Transfers go with the next plan, and run in order before all else in it. An evicted page is intact until then."""

    def __init__(self, num_places: int) -> None:
        self._free = list(reversed(range(num_places)))
        self._place_of: OrderedDict[Hashable, int] = OrderedDict()  # least recently used first
        self._transfers: list[Transfer] = []

    def __contains__(self, key: Hashable) -> bool:
        return key in self._place_of

    def save(self, page: int, key: Hashable, needed: Container[Hashable]) -> None:
        """Takes the oldest place that holds no `needed` key, if there is one."""
        if key in self._place_of:  # it came from here, and a published page never changes
            self._place_of.move_to_end(key)
            return
        if not self._free and (oldest := next((own for own in self._place_of if own not in needed), None)):
            self._free.append(self._place_of.pop(oldest))
        if self._free:
            place = self._place_of[key] = self._free.pop()
            self._transfers.append(Transfer(page, place, to_host=True))

    def load(self, page: int, key: Hashable) -> None:
        self._place_of.move_to_end(key)
        self._transfers.append(Transfer(page, self._place_of[key], to_host=False))

    def take_transfers(self) -> list[Transfer]:
        transfers, self._transfers = self._transfers, []
        return transfers
