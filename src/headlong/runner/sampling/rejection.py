"""Rejection sampling, for a caller's draft that comes with its logits or an acceptance threshold.

This is rare, and sends whole rows of logits anyway, so it is plain PyTorch and runs outside any replay.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.data import Samples, Scores
from headlong.runner.transfers import to_device
from headlong.types.sampling import Sampling
from headlong.types.steps import Draft


def resample(draft: Draft, root: int, sampling: Sampling, logits: Tensor, scores: Scores, samples: Samples) -> None:
    """Replaces the sample before each of the chain's tokens: by that token if it is accepted, or else by another."""
    assert draft.rejection is not None
    rejection, device, vocab = draft.rejection, logits.device, logits.shape[1]
    rows = slice(root, root + len(draft.tokens))
    drafted, plain = to_device(np.array(draft.tokens, np.int64), device)[:, None], samples.token[rows, None].long()

    x = scores.values[rows] if sampling.rules else logits[rows]
    if sampling.filtered:
        floor, centre, radius = scores.band[rows].split(1, dim=1)
        x = x.where((x >= floor) & ((x - centre).abs() <= radius), -torch.inf)
    if sampling.temperature:
        p = F.softmax((x - x.amax(1, keepdim=True)).double() / sampling.temperature, dim=1)
    else:
        p = torch.zeros_like(x, dtype=torch.float64).scatter_(1, plain, 1.0)
    if rejection.logits is None:
        q = torch.zeros_like(p).scatter_(1, drafted, 1.0)
    else:
        given = np.frombuffer(rejection.logits, np.float32).reshape(-1, vocab)[: len(draft.tokens)]
        q = F.softmax(to_device(given, device).double(), dim=1)

    generator = torch.Generator(device).manual_seed(rejection.seed)
    bar = rejection.threshold or torch.rand(len(p), 1, generator=generator, dtype=torch.float32, device=device)
    wanted = p.gather(1, drafted)
    accepted = (wanted > 0) & (wanted >= bar * q.gather(1, drafted))
    residual, other = ((p - q).clamp(min=0) / torch.empty_like(p).exponential_(generator=generator)).max(
        1, keepdim=True
    )
    token = torch.where(accepted, drafted, other.where(residual > 0, plain))

    sound = samples.logprob[rows] < torch.inf  # a row that failed must keep its NaN or +inf
    samples.token[rows] = token[:, 0].int().where(sound, samples.token[rows])
    logprob = logits[rows].gather(1, token)[:, 0] - samples.log_sum[rows]
    samples.logprob[rows] = logprob.where(sound, samples.logprob[rows])
