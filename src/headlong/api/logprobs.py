"""Log-probs as a caller reads them: for each position, a dict by token id."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from headlong.types.outputs import Logprob
from headlong.types.steps import Token

_UNSCORED = Token(-1, 0.0)


def list_logprobs(tokens: Iterable[Token | None]) -> list[Any]:
    """None stands for a position that has no score."""
    return [token and _entries(token) for token in tokens]


class PackedLogprobs(Sequence[Any]):
    """Reads like `list_logprobs`, but makes each dict when it is read. An entry takes 8 bytes here, and 130 there."""

    def __init__(self, tokens: Iterable[Token | None]) -> None:
        self._ids, self._ranks, self._logprobs = array("i"), array("i"), array("d")
        self._drafted, self._tops, self._top_ends = bytearray(), bytearray(), array("q", [0])
        for token in (token or _UNSCORED for token in tokens):
            self._ids.append(token.id)
            self._ranks.append(token.rank)
            self._logprobs.append(token.logprob)
            self._drafted.append(token.drafted)
            self._tops += token.packed_top
            self._top_ends.append(len(self._tops))

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        return list(map(self._read, at)) if isinstance(at, range) else self._read(at)

    def _read(self, at: int) -> dict[int, Logprob] | None:
        if self._ids[at] == _UNSCORED.id:
            return None
        top = bytes(self._tops[self._top_ends[at] : self._top_ends[at + 1]])
        return _entries(Token(self._ids[at], self._logprobs[at], self._ranks[at], top, drafted=bool(self._drafted[at])))


def _entries(token: Token) -> dict[int, Logprob]:
    entries = {token.id: Logprob(token.logprob, token.rank, token.drafted)}
    for rank, (token_id, logprob) in enumerate(token.top, start=1):
        entries.setdefault(token_id, Logprob(logprob, rank))
    return entries
