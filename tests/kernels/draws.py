"""Logit rows with their settings and histories, and the ops that turn them into tokens."""

import math
from typing import NamedTuple

import torch

from headlong.kernels import data
from headlong.runner.sampling.tables import SamplingTables
from headlong.types.sampling import MAX_CANDIDATES, MAX_LOGPROBS, Rules, Sampling
from headlong.types.steps import Admission
from tests.kernels.steps import copy_to, ints

UNWRITTEN = 7  # what outputs hold at first


class Row(NamedTuple):
    sampling: Sampling
    prompt: list = (0,)
    output: list = ()
    path: list = ()
    given: int = -1


class Step(NamedTuple):
    logits: torch.Tensor
    slots: data.Slots
    draws: data.Draws
    settings: data.SlotSettings
    rules: data.SlotRules
    scores: data.Scores
    samples: data.Samples
    top: data.TopLogprobs
    candidates: data.Candidates


def ruled(**rules):
    return Sampling(rules=Rules(**rules))


def make_step(logits, rows):
    """Each row has its own slot and noise, and a random mask and edited logits in case its rules ask for them."""
    (count, vocab), own = logits.shape, rows[::-1]  # by slot
    tables = SamplingTables(count, vocab, torch.device("cpu"))
    tables.admit(
        [Admission(slot=i, tokens=[], prompt_length=0, sampling=row.sampling, choice=i) for i, row in enumerate(own)]
    )
    paths, known = _table([row.path for row in rows]), [[*row.prompt, *row.output] for row in own]
    lengths, starts = ints([len(tokens) for tokens in known]), ints([len(row.prompt) for row in own])
    indices, given = ints([len(row.output) + len(row.path) for row in rows]), ints([row.given for row in rows])
    mask = torch.randint(-(2**31), 2**31, (count, -(-vocab // 32))).int()

    def blank(dtype, *width):
        return torch.full((count, *width), UNWRITTEN, dtype=dtype)

    whole, real = torch.int32, torch.float32
    return Step(
        logits,
        data.Slots(_table(known), lengths, starts, blank(whole), paths, paths),
        data.Draws(ints([count]), ints(range(count)).flip(0), indices, given, paths),
        tables.settings,
        tables.rules,
        data.Scores(torch.randn(count, vocab), mask, blank(real), blank(real, 3)),
        data.Samples(*map(blank, (whole, real, real, whole))),
        data.TopLogprobs(blank(whole), blank(whole, MAX_LOGPROBS), blank(real, MAX_LOGPROBS)),
        data.Candidates(*(blank(dtype, MAX_CANDIDATES) for dtype in (whole, real, real, whole))),
    )


def run_step(kernels, step):
    """Runs every op on a copy, in which the logits and the scores have strides of their own."""
    step = copy_to(step, kernels.device)
    logits, slots, draws, settings, rules, scores, samples, top, candidates = step
    logits, scores = _spread(logits, 3), scores._replace(values=_spread(scores.values, 5))
    kernels.apply_rules(logits, slots, draws, settings, rules, scores)
    kernels.find_bands(logits, draws, settings, scores)
    kernels.expose_scores(logits, draws, settings, scores)
    kernels.sample(logits, draws, settings, scores, samples)
    kernels.top_logprobs(logits, draws, settings, samples, top)
    kernels.list_candidates(logits, draws, settings, scores, samples, candidates)
    return copy_to(step._replace(scores=scores), "cpu")


def kept(step):
    """After a step has run, whether each row could have drawn each token."""
    is_ruled, is_filtered = (flags[step.draws.slot, None] > 0 for flags in step.settings[:2])
    x, (floor, centre, radius) = step.scores.values.where(is_ruled, step.logits), step.scores.band.split(1, dim=1)
    return (x > -math.inf) & (~is_filtered | (x >= floor) & ((x - centre).abs() <= radius))


def _table(lists):
    width = max(map(len, lists)) + 1
    return ints([[*items, *[1] * (width - len(items))] for items in lists])


def _spread(x, gap):
    return torch.nn.functional.pad(x, (0, gap), value=math.nan)[:, :-gap]
