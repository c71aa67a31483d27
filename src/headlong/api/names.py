"""Finds open requests by the ids that their callers chose."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class RequestNames(Generic[_T]):
    """Several requests may have one name. None is no name."""

    def __init__(self) -> None:
        self._named: dict[Hashable, set[_T]] = {}

    def add(self, name: Hashable, request: _T) -> None:
        if name is not None:
            self._named.setdefault(name, set()).add(request)

    def remove(self, name: Hashable, request: _T) -> None:
        if (namesakes := self._named.get(name)) is not None:
            namesakes.discard(request)
            if not namesakes:
                del self._named[name]

    def find(self, names: Hashable | Iterable[Hashable]) -> list[_T]:
        listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        return [request for name in dict.fromkeys(listed) for request in list(self._named.get(name, ()))]
