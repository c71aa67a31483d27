"""The failures of tests/parallel, with the other victims and causes."""

# ruff: noqa: F401, F811 (fixtures)

import httpx
import pytest

from tests.parallel import test_leader, test_orchestrator
from tests.parallel.conftest import alone, cleanup, long_model, start, start_ranks
from tests.parallel.harness import HEADLONG, PIPELINE, PROMPT, TENSOR, TOKENS, flags
from tests.server.harness import PATIENCE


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


def test_a_terminated_tgi_launch_ends_every_rank_cleanly(start_ranks, long_model, alone):
    line = ["--num-shard", "2", "--hostname", "127.0.0.1", "--port", "0", "--prometheus-port", "0"]
    ranks = start_ranks(*[[*HEADLONG, "tgi", "--model-id", long_model, *line, *flags({})]] * 2)
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": TOKENS}}
    answer = httpx.post(ranks[0].said("url") + "/generate", json=body, trust_env=False, timeout=PATIENCE)
    assert answer.json()["generated_text"] == alone.text
    for rank in ranks:
        rank.process.terminate()
    assert [rank.finish() for rank in ranks] == [0, 0] and not ranks[1].err
