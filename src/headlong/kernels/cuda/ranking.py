"""The likeliest tokens of each row, in one pass over the vocabulary."""

import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import Value, from_sort_key, padded, sort_key
from headlong.kernels.data import Draws, Samples, Settings, TopLogprobs

_LAST = tl.constexpr(-(2**63))  # a standing below every token's


def top_logprobs(logits: Tensor, draws: Draws, settings: Settings, samples: Samples, out: TopLogprobs) -> None:
    rows, vocab = logits.shape
    columns = min(4096, padded(vocab))
    sizes = vocab, out.token.stride(0), columns, padded(triton.cdiv(vocab, columns))
    _top_logprobs[(rows,)](logits, draws, settings, samples, out, logits.stride(0), *sizes, num_warps=16)


@triton.jit
def _top_logprobs(
    logits: Value, draws: Value, settings: Value, samples: Value, out: Value, stride: Value,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Lays the vocabulary out in columns and keeps the best of each. Taking a token reopens only its own column."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    wanted = tl.load(settings.num_logprobs + tl.load(draws.slot + row))
    if wanted >= 0:
        scores = logits + row * stride
        chosen = _standing(scores, tl.load(samples.token + row), VOCAB)
        leaders, ahead = tl.full([COLUMNS], _LAST, tl.int64), tl.zeros_like(column)
        for start in range(0, VOCAB, COLUMNS):
            standings = _standing(scores, start + column, VOCAB)
            leaders = tl.maximum(leaders, standings)
            ahead += (standings > chosen).to(tl.int32)
        tl.store(out.rank + row, tl.sum(ahead) + 1)

        log_sum = tl.load(samples.log_sum + row)
        for place in range(wanted):
            best = tl.max(leaders)
            token = 0x7FFFFFFF - best.to(tl.int32)
            tl.store(out.token + row * WIDTH + place, token)
            tl.store(out.logprob + row * WIDTH + place, from_sort_key((best >> 32).to(tl.int32)) - log_sum)
            rivals = _standing(scores, token % COLUMNS + COLUMNS * tl.arange(0, DEPTH), VOCAB)
            leaders = tl.where(leaders == best, tl.max(tl.where(rivals < best, rivals, _LAST)), leaders)


@triton.jit
def _standing(scores: Value, token: Value, VOCAB: tl.constexpr) -> Value:
    """An int64 that orders tokens by score, then by lower id."""
    key = sort_key(tl.load(scores + token, token < VOCAB, 0.0))
    return tl.where(token < VOCAB, key.to(tl.int64) << 32 | (0x7FFFFFFF - token), _LAST)
