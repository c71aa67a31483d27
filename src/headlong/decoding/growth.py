"""Chooses the nodes of learned drafts, for a batch of sequences at once, without the host's seeing any of them."""

import torch
from torch import Tensor

# Every node scores below its parent, even in a row of NaN. So the best nodes form a tree, parents first.
_LEAST, _MOST = -30.0, -1e-4


class Forest:
    """Grows level by level: the `width` likeliest nodes of one level each get their `width` likeliest children."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._levels: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []  # tokens, log-probs, scores and parents
        self._scores = torch.zeros(count, 1, device=device)  # of the frontier: its paths' log-probs
        self._frontier = torch.zeros(count, 1, dtype=torch.int64, device=device)  # nodes count from 1, after the root
        self._size = 1

    def add_level(self, tokens: Tensor, logprobs: Tensor) -> None:
        """Takes the children of the frontier: [sequences, its nodes, width]."""
        logprobs = logprobs.nan_to_num(_LEAST).clamp_(_LEAST, _MOST)
        parents = self._frontier[..., None].expand_as(tokens)
        self._levels.append(
            (
                tokens.flatten(1),
                logprobs.flatten(1),
                (self._scores[..., None] + logprobs).flatten(1),
                parents.flatten(1),
            )
        )

    def advance(self, width: int) -> tuple[Tensor, Tensor]:
        """Moves the frontier to the last level. Returns its tokens, and its parents' places in the old one."""
        tokens, _, scores, _ = self._levels[-1]
        self._scores, chosen = scores.topk(width)
        self._frontier = chosen + self._size
        self._size += tokens.shape[1]
        return tokens.gather(1, chosen), chosen // width

    def best(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, parents and log-probs of the likeliest nodes, in order. Any start of them is a tree too."""
        tokens, logprobs, scores, parents = (torch.cat(each, dim=1) for each in zip(*self._levels, strict=True))
        order = scores.topk(min(count, scores.shape[1])).indices
        ranks = torch.arange(order.shape[1], device=order.device).expand_as(order)
        rank_of = order.new_full((len(order), 1 + scores.shape[1]), -1).scatter_(1, order + 1, ranks)
        return tokens.gather(1, order), rank_of.gather(1, parents.gather(1, order)).int(), logprobs.gather(1, order)
