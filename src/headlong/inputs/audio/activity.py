"""Energy-based voice activity detection. Speech, however quiet, rises and falls; silence, hiss and hum do not.

Activity need not be speech: that is for the model to say. Times are in frames of the spectrogram, 10 ms each.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headlong.inputs.audio.mel import Power

_STEP = 10  # frames whose power is averaged, which evens out noise
_EDGE = 2  # frames at each end, where the cut itself sounds like a click
_BANDS = 8
_REACH = 5  # steps to each side, among which the quietest is the background
_RISE = 4.0  # times the background's power, in any band
_DEPTH = 1e-6  # of a step's loudest band; below it is only leakage and rounding

# These are in steps.
_MAX_LEAD = 10  # Whisper's first timestamp is at most 1 s
_PAUSE = 5  # also kept before an onset, for a soft first sound
_CUT_RANGE, _CUT_WIDTH = 80, 3
_MAX_TIMING_ERROR = 30  # of the timestamp that ends a segment


class Activity:
    def __init__(self, power: Power) -> None:
        """`power` is of the audio alone, without the silence that pads a window."""
        inner = np.clip(np.arange(len(power)), _EDGE, len(power) - 1 - _EDGE)
        starts = np.arange(0, max(len(power) - _STEP // 2, 1), _STEP)  # a short remainder joins the last step
        steps = np.add.reduceat(power[np.maximum(inner, 0)], starts) / np.diff(starts, append=len(power))[:, None]
        bands = np.add.reduceat(steps, np.linspace(0, power.shape[1], _BANDS, endpoint=False, dtype=int), axis=1)
        bands = np.maximum(bands, _DEPTH * bands.max(axis=1, keepdims=True))
        around = sliding_window_view(np.pad(bands, ((_REACH, _REACH), (0, 0)), mode="edge"), 2 * _REACH + 1, axis=0)
        self._frames = len(power)
        self._active = (bands > _RISE * around.min(axis=-1)).any(axis=1)
        self._loudness = np.cbrt(bands).sum(axis=1)

    def __bool__(self) -> bool:
        return bool(self._active.any())

    def lead(self) -> int:
        """How much can be skipped at the start, so that the window opens just before the first activity."""
        first = int(self._active.argmax()) if self else len(self._active)
        return (first - _PAUSE) * _STEP if first > _MAX_LEAD else 0

    def cut(self) -> int:
        """Where to end a whole window so that no word is cut: at its edge, or at the quietest moment near it."""
        if not self._active[-_PAUSE:].any():
            return self._frames
        first = max(len(self._active) - _CUT_RANGE, len(self._active) // 2)
        spans = sliding_window_view(self._loudness[first:], _CUT_WIDTH).sum(axis=1)
        latest = len(spans) - 1 - int(spans[::-1].argmin())
        return (first + latest) * _STEP + _CUT_WIDTH * _STEP // 2

    def unheard(self, heard: int, end: int) -> int:
        """Where the activity starts that a transcript up to `heard` leaves out; `end` if there is none before that."""
        first = heard // _STEP
        active = np.flatnonzero(self._active[: end // _STEP])
        onsets = active[(np.diff(active, prepend=-1) > _PAUSE) & (active >= first)]
        onset = int(onsets[0]) if len(onsets) else len(self._active)
        if np.count_nonzero(self._active[first : min(onset, end // _STEP)]) > _MAX_TIMING_ERROR:
            return heard
        return max(heard, (onset - _PAUSE) * _STEP) if len(onsets) else end
