"""Ranks that torchrun or mpirun has started."""

import json
import signal

import httpx
import pytest

from headlong import LLM, OptionError
from tests.parallel.harness import (
    HEADLONG,
    PIPELINE,
    PROMPT,
    TENSOR,
    TOKENS,
    assert_on_loopback,
    flags,
    free_port,
    listeners,
    mpirun,
    promptly,
    script,
    torchrun,
)
from tests.server.harness import PATIENCE, wait_until

AFTERMATH = """
import gc, psutil, threading, time
me = psutil.Process()
ranks = [each for each in me.parent().children() if each.cmdline() == me.cmdline()]
say(listening=[[c.laddr.ip for c in rank.net_connections() if c.status == "LISTEN"] for rank in ranks])
llm.close()
gc.collect()
time.sleep(0.2)
say(threads=[open(f"/proc/self/task/{thread.id}/comm").read() for thread in me.threads()])
say(left=[gc.get_freeze_count(), len(me.net_connections()), threading.active_count()])
try:
    LLM(folder, **options)
except ValueError as error:
    say(again=str(error))
"""


def test_mpirun_with_a_draft_model(start, long_model, alone):
    drafting = {"draft_model": str(long_model), "speculate": "draft", "num_speculative_tokens": 3}
    job = start(*mpirun(), *script(long_model, TENSOR | drafting, AFTERMATH))
    assert job.finish() == 0, job.err
    assert job.said("tokens") == alone.token_ids and job.out.count("tokens") == 1
    assert [set(addresses) for addresses in job.said("listening")] == [{"127.0.0.1"}] * 2
    assert job.said("left") == [0, 0, 1]
    assert not [name for name in job.said("threads") if "gloo" in name or "tcpstore" in name]
    assert "only one engine" in job.said("again")


def test_torchrun_on_two_hosts_and_then_a_lost_link(network, start, long_model, alone):
    command = script(long_model, PIPELINE, "run_endlessly(); sys.exit(1)")
    leader, follower = (start(*network.torchrun(host), *command) for host in (0, 1))
    assert leader.said("tokens") == alone.token_ids
    [rank] = follower.process.children()
    with promptly():
        network.unplug()
        assert "rank 1 has died, or cannot be reached" in leader.said("error")
        wait_until(lambda: rank not in follower.members())
    assert "the leader has died, or cannot be reached" in follower.err and not follower.out
    assert leader.finish() == follower.finish() == 1


def test_serve_under_torchrun_finishes_its_requests_when_terminated(start, long_model, alone):
    port = free_port()
    job = start(*torchrun(), *HEADLONG, "serve", long_model, "--port", port, *flags(TENSOR))
    url, ranks = job.said("url"), job.process.children(recursive=True)
    assert [address.port for address in listeners(*ranks)].count(port) == 1
    assert_on_loopback(*ranks)
    body = {"model": str(long_model), "prompt": PROMPT, "temperature": 0}
    with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as http:
        assert (
            http.post("/v1/completions", json=body | {"max_tokens": TOKENS}).json()["choices"][0]["text"] == alone.text
        )
        with http.stream("POST", "/v1/completions", json=body | {"max_tokens": 100, "stream": True}) as stream:
            job.process.terminate()  # which torchrun passes on to every rank
            assert b'"finish_reason":"length"' in stream.read()
    job.finish()
    assert "headlong:" not in job.err


def test_a_batch_job_is_written_once_and_ends_when_nothing_is_left(start, start_ranks, long_model, alone, tmp_path):
    (tmp_path / "in").write_text(PROMPT)
    files = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
    command = [*HEADLONG, "generate", long_model, *files, "--max-tokens", TOKENS, "--temperature", 0, *flags(PIPELINE)]
    job = start(*torchrun(), *command)
    assert job.finish() == 0, job.err
    assert [rank.finish() for rank in start_ranks(command, command)] == [0, 0]
    assert json.loads((tmp_path / "out").read_text())["outputs"][0]["token_ids"] == alone.token_ids


def test_a_killed_rank_ends_the_other_with_an_error(start_ranks, long_model, victim=0):
    ranks = start_ranks(*[script(long_model, TENSOR, "run_endlessly(); sys.exit(1)")] * 2)
    ranks[0].said("tokens")
    with promptly():
        ranks.pop(victim).process.kill()
        [other] = ranks
        assert other.finish() == 1
    assert "has died" in other.out + other.err and "Traceback" not in other.err


def test_a_follower_that_differs_is_refused_by_all(
    start_ranks, long_model, model="", options=PIPELINE, problem="rank 0 has tensor_parallel_size=2, and rank 1 has 1"
):
    command = [*HEADLONG, "generate", "--prompt", "a"]
    ranks = start_ranks([*command, long_model, *flags(TENSOR)], [*command, long_model / model, *flags(options)])
    for rank in ranks:
        assert rank.finish() == 1, rank.err
        assert problem in rank.err and "Traceback" not in rank.err


def test_ctrl_c_ends_a_leader_whose_followers_never_come(start, long_model):
    variables = {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": free_port()}
    job = start(*HEADLONG, "generate", long_model, "--prompt", "a", *flags(TENSOR), **variables)
    wait_until(lambda: len(listeners(job.process)) == 2)
    with promptly():
        job.process.send_signal(signal.SIGINT)
        assert job.finish() == 130


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"RANK": "1", "WORLD_SIZE": "3"}, "is 2, but the launcher has started 3 processes"),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4"}, "started 4 processes"),
        ({"RANK": "first", "WORLD_SIZE": "2"}, "must hold integers"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "need MASTER_ADDR"),
    ],
)
def test_a_wrong_launch_is_refused(tiny_model, monkeypatch, variables, problem):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with promptly(), pytest.raises(OptionError, match=problem):
        LLM(tiny_model, **TENSOR)
