"""Under torchrun or mpirun, only the leader rank goes on to open ports and files."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from headlong.types.options import EngineOptions


@contextlib.contextmanager
def as_leader(model: str, keywords: Mapping[str, Any]) -> Iterator[None]:
    """A follower rank never enters the block. If the block raises, the launcher ends the followers."""
    if (options := EngineOptions.parse(keywords)).num_ranks == 1:
        yield
        return
    from headlong.workers.launch import dismiss_followers, follow_if_launched

    follow_if_launched(model, options)
    yield
    dismiss_followers(options)
