"""The watermark of Kirchenbauer et al. (arXiv:2301.10226). It runs beside the engine, where torch is loaded anyway."""

import numpy as np

_HASH_KEY = 15485863  # shared with TGI and transformers, so that their detectors work


def add_watermark(row: bytes, previous: int, gamma: float, delta: float) -> bytes:
    """Adds `delta` to a fraction `gamma` of a row of float32 logits. The previous token seeds the choice."""
    import torch

    logits = np.frombuffer(row, np.float32).copy()
    order = torch.randperm(len(logits), generator=torch.Generator().manual_seed(_HASH_KEY * previous), device="cpu")
    logits[order.numpy()[: int(len(logits) * gamma)]] += delta
    return logits.tobytes()
