import statistics
from itertools import pairwise

import pytest

from headlong import OptionError
from headlong.bench.workload import Workload, distinct_prompts


@pytest.mark.parametrize(("count", "length", "parted_by"), [(10, 1, 1), (10, 30, 1), (11, 30, 2), (1000, 3, 3)])
def test_prompts_part_as_early_as_they_can(count, length, parted_by):
    prompts = distinct_prompts(count, length, vocab_size=10, seed=0)
    assert [len(prompt) for prompt in prompts] == [length] * count
    assert len({tuple(prompt[:parted_by]) for prompt in prompts}) == count
    assert {token for prompt in prompts for token in prompt} <= set(range(10))


def test_the_seed_chooses_the_prompts():
    first, again, other = (distinct_prompts(4, 8, 1000, seed) for seed in (1, 1, 2))
    assert first == again != other


def test_arrivals_are_a_seeded_poisson_process():
    def arrivals(**pace):
        return Workload(input_len=1, output_len=1, num_prompts=10_000, concurrency=1, **pace).arrivals()

    first, again, other = (arrivals(request_rate=4, seed=seed) for seed in (1, 1, 2))
    gaps = [late - early for early, late in pairwise(first)]
    assert first == again != other
    assert (statistics.fmean(gaps), statistics.stdev(gaps)) == pytest.approx((1 / 4, 1 / 4), rel=0.05)
    assert arrivals() == [0] * 10_000


def test_more_prompts_than_exist():
    with pytest.raises(OptionError, match="too few distinct prompts"):
        distinct_prompts(101, 2, vocab_size=10, seed=0)
