"""The failures of tests/parallel, with the other victims and causes."""

# ruff: noqa: F401, F811 (fixtures)

import pytest

from tests.parallel import test_leader, test_orchestrator
from tests.parallel.conftest import cleanup, long_model, start, start_ranks
from tests.parallel.harness import PIPELINE, TENSOR


@pytest.mark.parametrize(
    ("layout", "victim", "busy"),
    [(TENSOR, 0, False), (PIPELINE, 1, False), (PIPELINE, 0, True), (TENSOR | PIPELINE, 2, True)],
)
def test_a_killed_worker(long_model, capfd, layout, victim, busy):
    test_orchestrator.test_a_killed_rank_ends_open_requests(long_model, capfd, layout, victim, busy)


def test_a_killed_follower(start_ranks, long_model):
    test_leader.test_a_killed_rank_ends_the_other_with_an_error(start_ranks, long_model, victim=1)


def test_a_follower_without_the_model(start_ranks, long_model):
    test_leader.test_a_follower_that_differs_is_refused_by_all(start_ranks, long_model, "missing", TENSOR, "missing")
