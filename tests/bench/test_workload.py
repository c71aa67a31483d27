import pytest

from headlong import OptionError
from headlong.bench.workload import distinct_prompts


@pytest.mark.parametrize(("count", "length", "parted_by"), [(10, 1, 1), (10, 30, 1), (11, 30, 2), (1000, 3, 3)])
def test_prompts_part_as_early_as_they_can(count, length, parted_by):
    prompts = distinct_prompts(count, length, vocab_size=10, seed=0)
    assert [len(prompt) for prompt in prompts] == [length] * count
    assert len({tuple(prompt[:parted_by]) for prompt in prompts}) == count
    assert {token for prompt in prompts for token in prompt} <= set(range(10))


def test_the_seed_chooses_the_prompts():
    first, again, other = (distinct_prompts(4, 8, 1000, seed) for seed in (1, 1, 2))
    assert first == again != other


def test_more_prompts_than_exist():
    with pytest.raises(OptionError, match="too few distinct prompts"):
        distinct_prompts(101, 2, vocab_size=10, seed=0)
