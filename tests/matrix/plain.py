"""A plain decoder. For each token, transformers runs the whole sequence again, alone and with no cache."""

import functools
import math
import random
from typing import NamedTuple

import regex
import torch

from headlong.kernels.ops.sampling import gumbel_noise
from headlong.runner.sampling.tables import noise_key
from tests.learned import HIDDEN, VOCAB
from tests.matrix.features import OF_A_REQUEST
from tests.matrix.models import LETTERS, START

PATTERN = "([ab][b-f]|[c-f][ac]){40}"  # longer than any output
PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.2, "frequency_penalty": 0.1}
TEMPERATURE, MAX_TOKENS, BEAM_WIDTH, SOFT_ROWS = 0.9, 24, 3, 4
THOUGHT_END, THINKING_BUDGET = "ec", 7  # the prompt ends inside a thought; PATTERN may put off its ending
CHANGE_ANSWERS = frozenset(OF_A_REQUEST) - {"log-probs", "streaming"} | {"quantization"}


def process(request_id, logits, tokens, client_id):
    logits[(tokens[-1] + len(tokens)) % 4] += 1.5


class Task(NamedTuple):
    """One of a batch's three requests, which all begin alike, for more than a GPU's page.

    The last has another adapter, soft prompt and source than the others, so that pages show if they are wrongly shared.
    """

    kind: str | None
    features: frozenset[str]
    number: int
    seed: int

    @property
    def prompt(self):
        """The decoder's."""
        start = [START] * (self.kind == "encoder-decoders") + _common_tokens(70, 0)
        return self._with_soft_ids(start, not self.source) + _common_tokens(5 + 21 * self.number, self.seed + 10)

    @property
    def source(self):
        return (
            self._with_soft_ids(_common_tokens(37, 1 + self.variant), True) if self.kind == "encoder-decoders" else None
        )

    @property
    def variant(self):
        return self.number // 2

    @property
    def table(self):
        return torch.randn(SOFT_ROWS, HIDDEN, generator=torch.Generator().manual_seed(self.variant)) * 2

    @property
    def temperature(self):
        return TEMPERATURE if self.number or "parallel sampling" in self.features else 0

    @property
    def n(self):
        return 2 if "parallel sampling" in self.features else 1

    def _with_soft_ids(self, tokens, wanted):
        soft = range(VOCAB, VOCAB + SOFT_ROWS) if wanted and "soft prompts" in self.features else ()
        return [*tokens[:20], *soft, *tokens[20 + len(soft) :]]


def _common_tokens(count, seed):
    """Of those that the models favour, so that a drafter finds repeats."""
    return random.Random(seed).choices(range(4), k=count)


class Answer(NamedTuple):
    outputs: list[list[int]]
    logprobs: list[torch.Tensor]  # for each output, [prompt + output - 1, vocab]
    margin: float  # by which its closest choice was made


@functools.cache
@torch.no_grad()
def decode(checkpoints, task, *, windows=True):
    changes = frozenset(["int8"] * ("quantization" in task.features) + ["no windows"] * (not windows))
    decoder = _Decoder(checkpoints.oracle(task.kind, changes, task.variant if "LoRA" in task.features else None), task)
    outputs = (
        decoder.search() if "beam search" in task.features else [decoder.sample(choice) for choice in range(task.n)]
    )
    return Answer(outputs, [decoder.logits(output[:-1]).log_softmax(1) for output in outputs], decoder.margin)


class _Decoder:
    def __init__(self, model, task):
        self.model, self.task, self.prompt, self.margin = model, task, task.prompt, math.inf
        self.embeddings = torch.cat([model.get_input_embeddings().weight, task.table])

    def logits(self, output):
        tokens, source = torch.tensor([self.prompt + output]), self.task.source
        inputs = {"inputs_embeds": self.embeddings[torch.tensor([source]) if source else tokens], "use_cache": False}
        return self.model(**inputs | ({"decoder_input_ids": tokens} if source else {})).logits[0]

    def sample(self, choice):
        output, key = [], torch.tensor(noise_key(self.task.seed, choice))
        for index in range(MAX_TOKENS):
            scores = self._constrained(self._processed(self.logits(output)[-1], output), output)
            output.append(self._best(scores + self.task.temperature * gumbel_noise(key, index, VOCAB), 1)[0])
        return output

    def search(self):
        beams, totals = [[]], torch.zeros(1)
        for _ in range(MAX_TOKENS):
            logprobs = [self._beam_logprobs(beam) for beam in beams]
            scores = (torch.stack([*map(self._constrained, logprobs, beams)]) + totals[:, None]).flatten()
            best = self._best(scores, BEAM_WIDTH)
            beams, totals = [[*beams[index // VOCAB], index % VOCAB] for index in best], scores[best]
        self._best(totals, self.task.n)
        if self.task.n > 1:
            self._best(totals, 1)
        return beams[: self.task.n]

    def _beam_logprobs(self, output):
        """As in transformers, they are not normalized again after a processor."""
        raw, temperature = self.logits(output)[-1], self.task.temperature or 1
        return self._processed(raw.clone(), output) / temperature - (raw / temperature).logsumexp(0)

    def _processed(self, logits, output):
        if "logits processors" in self.task.features:
            process(None, logits, self.prompt + output, None)
        return logits

    def _constrained(self, scores, output):
        if "penalties" in self.task.features:
            repetition, presence, frequency = PENALTIES.values()
            for token in set(self.prompt + output) & set(range(VOCAB)):
                scores[token] *= 1 / repetition if scores[token] > 0 else repetition
                scores[token] -= presence * (token in output) + frequency * output.count(token)
        text = "".join(LETTERS[token] for token in output)
        if "structured output" in self.task.features:
            scores[[not regex.fullmatch(PATTERN, text + letter, partial=True) for letter in LETTERS]] = -math.inf
        if "thinking budgets" in self.task.features and len(text) >= THINKING_BUDGET and THOUGHT_END not in text:
            forced = THOUGHT_END[text[THINKING_BUDGET:].endswith(THOUGHT_END[0])]
            if scores[LETTERS.index(forced)] > -math.inf:
                scores[[letter != forced for letter in LETTERS]] = -math.inf
        return scores

    def _best(self, scores, count):
        values, indices = scores.topk(count + 1)
        self.margin = min(self.margin, (values[-2] - values[-1]).item())
        return indices[:count].tolist()
