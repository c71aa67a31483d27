"""The requests that a measurement sends."""

import random
from itertools import accumulate

from msgspec import Struct

from headlong.types.errors import OptionError

WARM_UP_TOKENS = 8


class Workload(Struct, frozen=True, kw_only=True):
    input_len: int
    output_len: int
    num_prompts: int
    concurrency: int
    seed: int = 0
    request_rate: float | None = None  # a second; None sends each request as soon as `concurrency` allows

    def arrivals(self) -> list[float]:
        """Seconds from the start, before which each request is not sent. At a rate, they are a Poisson process."""
        if self.request_rate is None:
            return [0.0] * self.num_prompts
        draw = random.Random(f"arrivals {self.seed}")
        return list(accumulate((draw.expovariate(self.request_rate) for _ in range(self.num_prompts - 1)), initial=0.0))


def distinct_prompts(count: int, length: int, vocab_size: int, seed: int) -> list[list[int]]:
    """Random prompts that differ as early as the vocabulary allows, so that the prefix cache saves no work."""
    head = 1
    while head < length and vocab_size**head < count:
        head += 1
    if vocab_size**head < count:
        raise OptionError(f"a vocabulary of {vocab_size} has too few distinct prompts of input_len={length}")
    draw = random.Random(seed)
    return [
        [code // vocab_size**place % vocab_size for place in range(head)]
        + draw.choices(range(vocab_size), k=length - head)
        for code in draw.sample(range(vocab_size**head), count)
    ]
