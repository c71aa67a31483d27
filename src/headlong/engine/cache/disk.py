"""The tier of the KV cache that is on disk: which pages are there, and which have yet to be written.

A page is written when it is evicted, when the engine has nothing else to do, or when the engine closes. The runner has
the files, which may turn out to be damaged or gone. So pages are loaded before a sequence is admitted, not by its plan.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice

from headlong.types.steps import DiskContents, Transfer

_BATCH_BYTES = 1 << 26  # moved between two steps, which is how long running sequences or a new request may have to wait


class DiskPool:
    def __init__(
        self, shards: Sequence[DiskContents], max_bytes: int, transfer_now: Callable[[list[Transfer]], list[int]]
    ) -> None:
        page_bytes = sum(shard.page_bytes for shard in shards)
        self.transfer_now = transfer_now
        self.batch_size = max(1, _BATCH_BYTES // page_bytes)
        self.unsaved: OrderedDict[int, None] = OrderedDict()  # idle pages that were used since their last save
        self._capacity = max_bytes // page_bytes
        self._names = OrderedDict.fromkeys(name for shard in shards for name in shard.names)  # oldest first

    def __contains__(self, key: tuple[int, bytes]) -> bool:
        return _name(key) in self._names

    def next_to_save(self) -> list[int]:
        """A batch of the oldest unsaved pages. It drops any that the newer ones would push out of the folder."""
        while len(self.unsaved) > self._capacity:
            self.unsaved.popitem(last=False)
        return list(islice(self.unsaved, self.batch_size))

    def save(self, page: int, key: tuple[int, bytes]) -> Transfer:
        """If the file is there already, the transfer only marks it as recently used."""
        self._names[name := _name(key)] = None
        self._names.move_to_end(name)
        while len(self._names) > self._capacity:
            self._names.popitem(last=False)
        self.unsaved.pop(page, None)
        return Transfer(page, name, saves=True)

    def load(self, page: int, key: tuple[int, bytes]) -> Transfer:
        return Transfer(page, _name(key), saves=False)

    def forget(self, key: tuple[int, bytes]) -> None:
        self._names.pop(_name(key), None)


def _name(key: tuple[int, bytes]) -> bytes:
    return key[0].to_bytes(1) + key[1]
