"""The (W, N, G) configuration of lookahead decoding."""

from typing import NamedTuple


class LookaheadConfig(NamedTuple):
    window: int  # W: rows of the Jacobi window
    ngram: int  # N
    guesses: int  # G: n-grams kept for each token

    @property
    def problem(self) -> str | None:
        if min(self.window, self.ngram) < 1 or self.guesses < 0:
            return "must have W and N of at least 1, and G of at least 0"
        return "with N=1 must be (1, 1, 0), which is off" if self.ngram == 1 and self != (1, 1, 0) else None

    @property
    def num_drafts(self) -> int:
        """The most nodes in a step, besides the root."""
        return max(self.ngram - 2, 0) + (self.window - 1 + self.guesses) * (self.ngram - 1)


# What a request gets, and the most that it may ask for, on an engine without a `lookahead_config`.
DEFAULT_LOOKAHEAD = LookaheadConfig(4, 3, 4)
LARGEST_LOOKAHEAD = LookaheadConfig(15, 5, 15)
