"""Chunked prefill and the token budget: how a step's rows are shared among decoding, prefill chunks and drafts."""

from dataclasses import dataclass, field

from headlong.engine.sequence import Sequence
from headlong.types.limits import Limits
from headlong.types.steps import Draft, DraftExpansion


class Chunking:
    """How prompts share a step's rows. The base is first come, first served."""

    def claim(self, backlog: int) -> int:
        """How much of the token budget a prompt reserves before a later one may be admitted."""
        return backlog

    def share(self, backlogs: list[int], budget: int) -> list[int]:
        """How many tokens each prompt runs in this step. `backlogs` are in scheduling order."""
        counts = []
        for backlog in backlogs:
            counts.append(min(backlog, budget))
            budget -= counts[-1]
        return counts


class EqualProgress(Chunking):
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


class WholePrompts(Chunking):
    """For a pooling model that cannot take chunks. Each prompt in turn is packed if it fits, and the first always is.

    A step has rows enough for the longest prompt, so one that exceeds `max_packed_tokens` is its only prefill.
    """

    def __init__(self, max_packed_tokens: int) -> None:
        self._most = max_packed_tokens

    def share(self, backlogs: list[int], budget: int) -> list[int]:
        counts, room = [], min(budget, max([self._most, *backlogs[:1]]))
        for backlog in backlogs:
            counts.append(backlog if backlog <= room else 0)
            room -= counts[-1]
        return counts


@dataclass
class TokenBudget:
    decoding: list[Sequence]
    rows: dict[Sequence, int]  # this and `logit_rows` leave out drafts
    logit_rows: dict[Sequence, int]
    spare_rows: int
    spare_logits: int
    drafts: dict[Sequence, Draft] = field(default_factory=dict)
    expansion: DraftExpansion | None = None  # if the device is to make some of the drafts

    @classmethod
    def share(
        cls, decoding: list[Sequence], prompts: list[Sequence], rows: int, most: int, chunking: Chunking, limits: Limits
    ) -> "TokenBudget":
        """`rows` are what decoding has left, and the prompts share up to `most` of them."""
        spare_logits = max(0, limits.max_logit_rows - len(decoding) - len(prompts))
        wanted = []
        for sequence in prompts:
            wanted.append(min(sequence.next_chunk, 1 + spare_logits) if sequence.scoring else sequence.next_chunk)
            spare_logits -= wanted[-1] - 1 if sequence.scoring else 0
        counts = chunking.share(wanted, min(rows, most))
        shares = dict.fromkeys(decoding, 1) | dict(zip(prompts, counts, strict=True))
        logit_rows = dict.fromkeys(shares, 1) | {s: own for s, own in zip(prompts, wanted, strict=True) if s.scoring}
        return cls(decoding, shares, logit_rows, rows - sum(counts), spare_logits)

    @property
    def room(self) -> int:
        """How many draft nodes fit. Each takes one row and one logit row."""
        return min(self.spare_rows, self.spare_logits)

    def room_without(self, sequences: list[Sequence]) -> int:
        rows, logit_rows = (sum(shares[s] for s in sequences) for shares in (self.rows, self.logit_rows))
        return min(self.spare_rows + rows, self.spare_logits + logit_rows)

    def give_up(self, sequence: Sequence, rows: int, logit_rows: int) -> None:
        self.rows[sequence] -= rows
        self.logit_rows[sequence] -= logit_rows
        self.spare_rows += rows
        self.spare_logits += logit_rows

    def add_draft(self, sequence: Sequence, draft: Draft) -> None:
        self.drafts[sequence] = draft
        self.spare_rows -= draft.size
        self.spare_logits -= draft.size
