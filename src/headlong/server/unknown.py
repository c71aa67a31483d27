"""Names in a body that nothing reads: which are misspellings, and the one log line for each of the others."""

import difflib
import functools
import logging
import re
from collections.abc import Iterable

logger = logging.getLogger(__name__)

MAX_NAME = 64  # characters of a name that are looked at, logged or quoted
_MAX_LOGGED = 1024
_INDEX = re.compile(r"\[\d+\]")

_logged: set[str] = set()


def find_intended(name: str, known: Iterable[str]) -> str | None:
    """The known name that differs from `name` only by case, separators or a slip of the fingers."""
    return _find_intended(name[:MAX_NAME], frozenset(known))


def log_once(path: str) -> None:
    path = _INDEX.sub("[]", path)
    if path in _logged or len(_logged) >= _MAX_LOGGED:
        return
    _logged.add(path)
    logger.warning("The field %a is unknown, and is ignored", path)
    if len(_logged) == _MAX_LOGGED:
        logger.warning("Further unknown fields will not be logged")


@functools.lru_cache(maxsize=1024)
def _find_intended(name: str, known: frozenset[str]) -> str | None:
    letters = _letters(name)
    # Two more letters make another word, not a slip: `prompt_id`, `timeout_ms`.
    candidates = {other: each for each in sorted(known) if abs(len(other := _letters(each)) - len(letters)) <= 1}
    for close in difflib.get_close_matches(letters, candidates, cutoff=0.75):
        swapped = sorted(close) == sorted(letters)
        if swapped or difflib.SequenceMatcher(None, close, letters).ratio() > 0.8:
            return candidates[close]
    return None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
