"""Ranks that the engine spawns: how they start, fail and end."""

import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from headlong import LLM, EngineError, Executor, ModelError, OptionError, Request, SamplingParams
from tests.features.oracle import pull_to_end
from tests.parallel.harness import (
    ENDLESS,
    EXACT,
    HEADLONG,
    PIPELINE,
    PROMPT,
    SCRIPT,
    TENSOR,
    TOKENS,
    assert_on_loopback,
    flags,
    listeners,
    promptly,
    script,
    workers_of,
)
from tests.server.harness import PATIENCE, wait_until
from tests.tiny import edited_weights

US = psutil.Process()


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not workers_of(US) and not list(tmp_path.glob("headlong-*"))


def test_a_script_without_a_main_guard_which_never_imports_torch(start, long_model, alone, tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    job = start(sys.executable, path, *script(long_model, TENSOR, "say(torch='torch' in sys.modules)")[3:])
    assert job.finish() == 0, job.err
    assert (job.said("tokens"), job.said("torch"), job.out.count("tokens")) == (alone.token_ids, False, 1)


def test_one_rank_makes_no_group_even_under_a_launcher(tiny_model, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delattr("torch.distributed.ProcessGroupGloo")
    before = listeners(US)
    with LLM(tiny_model, **EXACT):
        assert not workers_of(US) and listeners(US) == before


@pytest.mark.parametrize(("layout", "victim", "busy"), [(TENSOR, 1, True), (PIPELINE, 0, False)])
def test_a_killed_rank_ends_open_requests(long_model, capfd, layout, victim, busy):
    with Executor(long_model, **EXACT | layout) as executor:
        id = executor.submit(request := Request("a", SamplingParams(max_tokens=ENDLESS), streaming=True))
        executor.pull(id)
        if not busy:
            executor.pause(id)
            assert executor.inspect(id).state == "paused"
        with promptly():
            workers_of(US)[victim].kill()
            assert f"rank {victim} has died: it was killed by SIGKILL" in pull_to_end(executor, id)[-1].error
        assert not workers_of(US)
        with pytest.raises(EngineError, match="has died"):
            executor.submit(request)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("connecting", [False, True])
def test_a_rank_killed_while_starting(tiny_model, tmp_path, connecting):
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(LLM, tiny_model, **EXACT | TENSOR)
        wait_until(lambda: len(workers_of(US)) == 2)
        first, _ = workers_of(US)
        if connecting:  # the second then waits for the first
            first.suspend()
            wait_until(lambda: list(tmp_path.glob("headlong-*/store")))
        with promptly(), pytest.raises(EngineError, match="rank 0 has died"):
            first.kill()
            starting.result()


def test_a_server_reports_a_killed_rank(start, long_model, alone):
    job = start(*HEADLONG, "serve", long_model, "--port", 0, *flags(PIPELINE))
    body = {"model": str(long_model), "prompt": PROMPT, "temperature": 0}
    with httpx.Client(base_url=job.said("url"), trust_env=False, timeout=PATIENCE) as http:
        assert_on_loopback(*job.members())
        assert (
            http.post("/v1/completions", json=body | {"max_tokens": TOKENS}).json()["choices"][0]["text"] == alone.text
        )
        assert http.get("/health").status_code == 200
        endless = body | {"max_tokens": ENDLESS, "stream": True}
        with http.stream("POST", "/v1/completions", json=endless) as stream, promptly():
            workers_of(job.process)[1].kill()
            assert b"rank 1 has died" in stream.read()
    assert job.finish() == 1


def test_a_killed_parent_leaves_no_worker(start, long_model, alone):
    job = start(*script(long_model, TENSOR, "run_endlessly()"))
    assert job.said("tokens") == alone.token_ids and len(job.members()) == 3
    with promptly():
        job.process.kill()
        job.finish()


@pytest.mark.parametrize("loaded", [False, True])
def test_ctrl_c(start, long_model, alone, loaded):
    job = start(*HEADLONG, "generate", long_model, "--prompt", PROMPT, "--temperature", 0, *flags(TENSOR))
    wait_until(lambda: len(job.members()) == 3 and (not loaded or len(job.out) > len(alone.text)))
    with promptly():
        job.process.send_signal(signal.SIGINT)
        assert job.finish() == 130
    assert job.out.startswith(alone.text.rstrip("\ufffd") * loaded) and "Traceback" not in job.err


def test_a_server_drains_when_every_process_is_terminated(start, long_model):
    job = start(*HEADLONG, "serve", long_model, "--port", 0, *flags(TENSOR))
    body = {"model": str(long_model), "prompt": PROMPT, "max_tokens": 100, "stream": True}
    url = job.said("url") + "/v1/completions"
    with httpx.stream("POST", url, json=body, trust_env=False, timeout=PATIENCE) as stream:
        for process in job.members():
            process.terminate()
        assert b'"finish_reason":"length"' in stream.read()
    assert job.finish() == 0


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"tensor_parallel_size": 3}, "4 attention heads.* do not divide among tensor_parallel_size=3"),
        ({"numa_shards": 8}, "do not divide among numa_shards=8"),
        ({"pipeline_parallel_size": 3}, "pipeline_parallel_size=3 exceeds its 2 layers"),
        ({"cpu_experts": True}, "cpu_experts needs a model with routed experts"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_before_any_weight_is_read(tiny_copy, options, problem):
    (tiny_copy / "model.safetensors").write_bytes(b"")
    with pytest.raises(OptionError, match=problem):
        LLM(tiny_copy, **EXACT | options)


def test_a_bad_checkpoint_is_refused_by_name(tiny_copy):
    with edited_weights(tiny_copy) as tensors:
        del tensors["model.layers.1.mlp.up_proj.weight"]
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj\.weight is missing"):
        LLM(tiny_copy, **EXACT | PIPELINE)
