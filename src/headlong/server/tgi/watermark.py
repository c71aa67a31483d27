"""The watermark of Kirchenbauer et al. (arXiv:2301.10226)."""

from dataclasses import dataclass
from typing import Any

from headlong.types.outputs import Tensor

_HASH_KEY = 15485863  # shared with TGI and transformers, so that their detectors work


@dataclass(frozen=True)
class Watermark:
    """A logits processor that adds `delta` to a share `gamma` of the vocabulary, picked by the previous token."""

    gamma: float
    delta: float

    def __call__(self, request_id: int, logits: Tensor, token_ids: list[int], client_id: Any) -> None:
        import torch

        generator = torch.Generator().manual_seed(_HASH_KEY * token_ids[-1])
        green = torch.randperm(len(logits), generator=generator)[: int(len(logits) * self.gamma)]
        logits[green] += self.delta
