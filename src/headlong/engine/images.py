"""Schedules the vision tower within a step's budget, and keeps account of the cache of its outputs.

An image is encoded in the first step that reaches its tokens, unless its embeddings are still there. A step reads them
as it starts, and steps run in order. So they need to stay only while a prompt is partway through them.
"""

import math
from collections import OrderedDict

from headlong.engine.sequence import Sequence
from headlong.engine.token_budget import TokenBudget
from headlong.types.images import ImageEncoding, ImageSpan, VisionInfo
from headlong.types.limits import Limits
from headlong.types.steps import StepPlan


class ImageScheduler:
    def __init__(self, vision: VisionInfo, limits: Limits) -> None:
        self._vision, self._capacity = vision, limits.image_cache_tokens
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # each one's tokens, least recently used first
        self._needed: dict[bytes, int] = {}  # by the step that is being planned, or by the rest of a prompt

    def fit(self, budget: TokenBudget, prompts: list[Sequence], most: int) -> None:
        """Cuts the prompts' chunks, so that they and their images together cost at most so many rows.

        If the first in line has no room for its next image, that becomes the step's only prefill. If it must wait
        for room in the cache, the next takes its place, as that may be the prompt that holds the room.
        """
        if not any(sequence.images for sequence in prompts):
            return
        self._needed = {
            span.key: span.num_tokens
            for sequence in prompts
            for span in _spans_within(sequence, 0)
            if span.key in self._cached
        }
        rows, is_first = budget.spare_rows + sum(budget.rows[sequence] for sequence in prompts), True
        for sequence in prompts:
            count, cost = self._fit_chunk(sequence, budget, rows, most, is_first)
            budget.give_up(sequence, budget.rows[sequence] - count, 0)
            rows, most, is_first = rows - count, most - count - cost, is_first and not count

    def add_chunk(self, plan: StepPlan, sequence: Sequence, count: int) -> None:
        """Encodes the images that a chunk needs. It may be shorter than `fit` left it, but not longer."""
        assert sequence.slot is not None
        for span in _spans_within(sequence, count):
            if span.key not in self._cached:
                while sum(self._cached.values()) + span.num_tokens > self._capacity:
                    del self._cached[oldest := next(key for key in self._cached if key not in self._needed)]
                    plan.evicted_images.append(oldest)
                plan.images.append(ImageEncoding(span.key, sequence.slot, sequence.request.pixels[span.key]))
            self._cached[span.key] = span.num_tokens
            self._cached.move_to_end(span.key)

    def _fit_chunk(
        self, sequence: Sequence, budget: TokenBudget, rows: int, most: int, is_first: bool
    ) -> tuple[int, int]:
        """Its rows, and the cost of its images in rows. It may take more than its share, to end an image."""
        first, cost = sequence.first_unscheduled, 0
        longest = min(rows, budget.logit_rows[sequence] if sequence.scoring else sequence.next_chunk)
        count = max(0, min(budget.rows[sequence] or longest * is_first, rows, most))
        for span in _spans_within(sequence, count) if count else ():
            before = max(0, span.start - first)
            if before >= count:
                break
            least = span.end - first if self._vision.is_bidirectional else before + 1
            is_new = span.key not in self._cached and span.key not in self._needed
            own = math.ceil(span.num_tokens * self._vision.token_cost) * is_new
            is_over = least + cost + own > most
            has_room = span.key in self._needed or sum(self._needed.values()) + span.num_tokens <= self._capacity
            if least > longest or not has_room or (is_over and (cost or before or not is_first)):
                return before, cost
            self._needed[span.key], cost = span.num_tokens, cost + own
            count = max(least, count if is_over else min(count, most - cost))
        return count, cost


def _spans_within(sequence: Sequence, count: int) -> list[ImageSpan]:
    """The images that its next rows overlap. With a count of 0, the one that it is partway through."""
    first = sequence.first_unscheduled
    return [span for span in sequence.images if span.start < first + count and span.end > first]
