"""Cuts what Whisper wrote for a window at its timestamps. Times are in ticks, the step between two timestamps."""

from collections.abc import Sequence
from typing import NamedTuple

LEAST_ADVANCE = 50  # a second; this bounds the number of windows, whatever the model writes


class TimedSpan(NamedTuple):
    start: int
    end: int
    tokens: list[int]  # with its timestamps


def split(tokens: Sequence[int], first_timestamp: int, length: int, *, ended: bool) -> tuple[list[TimedSpan], int]:
    """Returns the spans to keep of a window with `length` ticks of audio, and the tick at which the next one starts.

    The model writes `<start> text <end>` for each span. If it has `ended` right after one, no more is said in the
    window. Otherwise speech runs over the edge, and is decoded again from the last `<end>`.
    """
    spans: list[TimedSpan] = []
    start, pending, has_text = 0, [], False
    for token in tokens:
        pending.append(token)
        if (tick := token - first_timestamp) < 0:
            has_text = True
        elif has_text:
            spans.append(TimedSpan(start, tick, pending))
            start, pending, has_text = tick, [], False
        else:
            start = tick

    advance = length
    if pending or not ended:
        if spans and spans[-1].end >= LEAST_ADVANCE:
            advance = min(spans[-1].end, length)
        elif has_text:
            spans.append(TimedSpan(start, length, pending))
    # What starts after the audio's end was made up from the padding.
    return [span._replace(end=min(span.end, length)) for span in spans if span.start < length], advance
