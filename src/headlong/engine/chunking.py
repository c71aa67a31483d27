"""Chunked prefill: how prompts share the token budget that decoding leaves in a step."""

from typing import Protocol

from headlong.types.options import ChunkingPolicy


class Chunking(Protocol):
    def claim(self, backlog: int) -> int:
        """How much of the token budget a prompt reserves before a later one may be admitted."""

    def share(self, backlogs: list[int], budget: int) -> list[int]:
        """How many tokens each prompt runs in this step. `backlogs` are in scheduling order."""


class FirstComeFirstServed:
    def claim(self, backlog: int) -> int:
        return backlog

    def share(self, backlogs: list[int], budget: int) -> list[int]:
        counts = []
        for backlog in backlogs:
            counts.append(min(backlog, budget))
            budget -= counts[-1]
        return counts


class EqualProgress:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size

    def claim(self, backlog: int) -> int:
        return min(backlog, self._page_size)

    def share(self, backlogs: list[int], budget: int) -> list[int]:
        counts = [0] * len(backlogs)
        # Shortest first, so that what a short prompt cannot use goes to the longer ones.
        for served, index in enumerate(sorted(range(len(backlogs)), key=backlogs.__getitem__)):
            counts[index] = min(backlogs[index], -(-budget // (len(backlogs) - served)))
            budget -= counts[index]
        return counts


def make_chunking(policy: ChunkingPolicy, page_size: int) -> Chunking:
    return EqualProgress(page_size) if policy == "equal_progress" else FirstComeFirstServed()
