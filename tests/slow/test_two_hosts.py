"""Four ranks, two in each of two network namespaces."""

import pytest

from tests.parallel.conftest import alone, cleanup, long_model, network, start  # noqa: F401 (fixtures)
from tests.parallel.harness import NUMA, PIPELINE, TENSOR, script


@pytest.mark.parametrize("layout", [TENSOR | PIPELINE | NUMA, {"tensor_parallel_size": 4}])
def test_they_give_the_tokens_of_one_rank_and_end_cleanly(network, start, long_model, alone, layout):  # noqa: F811
    hosts = [start(*network.torchrun(host, processes=2), *script(long_model, layout)) for host in (0, 1)]
    assert hosts[0].said("tokens") == alone.token_ids
    assert [host.finish() for host in hosts] == [0, 0]
