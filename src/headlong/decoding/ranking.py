"""Finds the likeliest children of a draft's nodes, with the sampler's own ops and the sampler's own noise.

The noise at a node is known before the model has run. A drafter that adds it guesses the token that will be drawn,
not the likeliest, and so a perfect one would always be right, at any temperature.
"""

import torch
from torch import Tensor

from headlong.decoding.results import Results
from headlong.decoding.tables import SamplingTables
from headlong.execution.arena import Arena, floats, ints
from headlong.kernels.data import Draws, Scores, Settings
from headlong.kernels.interface import Kernels
from headlong.types.sampling import Sampling
from headlong.types.steps import MAX_GROWTH_WIDTH, Admission


class Ranker:
    def __init__(self, kernels: Kernels, rows: int, vocab_size: int, tokens: Tensor | None, settings: Settings) -> None:
        """`tokens` are those of a reduced vocabulary, and `settings` are the sampler's."""
        self.logits = kernels.allocate(rows, vocab_size, torch.float32)
        self._kernels, self._tokens, self._settings = kernels, tokens, settings
        draws = Draws(ints(1), ints(rows), ints(rows), ints(rows), ints(rows, 1))
        unused = Scores(ints(1), ints(rows, -(-vocab_size // 32)), floats(rows), floats(rows, 3))
        # Noise is drawn for the sequences' own slots. The ranking then runs in one greedy slot of its own.
        self._noisy, self._greedy, scores = Arena(kernels.device, draws, draws, unused).groups
        self._greedy.size.fill_(rows)
        self._greedy.given.fill_(-1)
        self._scores, self._results = scores._replace(values=self.logits), Results(self.logits)
        self._tables = SamplingTables(1, vocab_size, kernels.device)
        wanted = Sampling(logprobs=min(MAX_GROWTH_WIDTH, vocab_size))
        self._tables.admit([Admission(slot=0, tokens=[], prompt_length=0, sampling=wanted)])

    def aim(self, slots: Tensor, output_indices: Tensor, parents: int) -> None:
        """Each of these slots is to have so many rows, whose children would be its output at that index."""
        for column, values in (self._noisy.slot, slots), (self._noisy.output_index, output_indices):
            column[: len(slots) * parents].view(-1, parents)[:] = values[:, None]

    def rank(self, rows: int) -> None:
        kernels, logits, results, settings = self._kernels, self.logits[:rows], self._results, self._tables.settings
        kernels.add_noise(logits, self._tokens, self._noisy, self._settings)
        kernels.sample(logits, self._greedy, settings, self._scores, results.samples)
        kernels.top_logprobs(logits, self._greedy, settings, results.samples, results.top)

    def best(self, count: int, parents: int, width: int) -> tuple[Tensor, Tensor]:
        """Tokens and log-probs [count, parents, width]."""
        tokens, logprobs = (x[: count * parents, :width].unflatten(0, (count, parents)) for x in self._results.top[1:])
        tokens = tokens.clamp(0, self.logits.shape[1] - 1)
        return tokens if self._tokens is None else self._tokens[tokens], logprobs
