"""The engine depends on neither the state nor the limits of the process that hosts it."""

import gc
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from headlong import LLM, AsyncLLM, EngineError, OptionError, Request, SamplingParams
from headlong.models.base import Model
from headlong.threads import ElasticPool
from tests import encoder_decoders, families
from tests.every_kind import VOCAB, every_encoder_kind, every_kind
from tests.faults import hosting
from tests.tiny import edit_json, edited_weights


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny_model, vast_model):
    root = tmp_path_factory.mktemp("hosted")
    (root / "llama").symlink_to(tiny_model)
    (root / "vast").symlink_to(vast_model)
    with edited_weights(shutil.copytree(tiny_model, root / "denormal")) as tensors:
        tensors["lm_head.weight"] *= 1e-39
    families.save_case(root / "deepseek", "deepseek_v3")
    for name in "t5", "whisper":
        shutil.copy(tiny_model / "tokenizer.json", encoder_decoders.save_case(root / name, name))
    (root / "whisper" / "preprocessor_config.json").write_text(json.dumps({"feature_size": 80, "chunk_length": 1}))
    return root


def host(program, root):
    """Returns what it printed."""
    command = [sys.executable, "-m", hosting.__name__, program, root]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, process_group=0) as process:
        try:
            printed = process.communicate(timeout=120)[0].decode()
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, printed
    return printed


def test_a_process_in_an_unusual_state_gets_the_same_bits(root, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    guess = {"draft_tokens": [1] * 8, "draft_logits": torch.randn(8, VOCAB, generator=generator)}
    guesses = [Request("a", SamplingParams(max_tokens=9, seed=seed), **guess) for seed in range(8)]
    scored = SamplingParams(max_tokens=4, seed=0, return_generation_logits=True)
    work = {
        "samples": np.sin(np.arange(8000) / 9) * np.logspace(0, -50, 8000),
        "states": torch.randn(5, 64, generator=generator),
        "engines": {
            "llama": ({}, every_kind() + guesses),
            "denormal": ({}, [Request("a", scored)]),
            "deepseek": ({"quantization": "int8", "numa_shards": 2}, [Request([1, 2, 3], scored)]),
            "t5": ({}, every_encoder_kind(root / "t5", speech=False)[:3]),
            "whisper": ({}, every_encoder_kind(root / "whisper", speech=True)[:3]),
        },
    }
    (root / "work").write_bytes(pickle.dumps(work))
    monkeypatch.chdir(root)
    expected = hosting.compute(root, work)

    assert host("unusual", root) == ""
    in_threads, in_a_process = pickle.loads((root / "results").read_bytes())
    for results in in_threads:
        assert [name for name in expected if results[name] != expected[name]] == []
    assert in_a_process == expected["llama"]


def test_a_forked_child_is_refused_and_leaves_the_parents_engines_working(root):
    host("forking", root)


def test_the_cache_fits_under_a_limit_on_address_space(tiny_copy):
    edit_json(tiny_copy / "config.json", max_position_embeddings=2**17)
    usual, room = resource.getrlimit(resource.RLIMIT_AS), 2**30
    hosting.set_soft_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + room)
    try:
        with LLM(tiny_copy, device="cpu", threads=1, max_num_seqs=64) as llm:
            assert len(llm.generate(hosting.SHORT)[0].outputs[0].token_ids) == 4
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)


def refuse_threads(monkeypatch):
    """The system's limit does not bind root."""

    def start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)


@pytest.mark.parametrize("kind", [LLM, AsyncLLM])
def test_a_start_at_the_limit_on_threads_says_so_and_leaves_no_process(tiny_model, monkeypatch, kind):
    children = set(psutil.Process().children())
    refuse_threads(monkeypatch)
    with pytest.raises(EngineError, match="cannot start: can't start new thread"):
        kind(tiny_model, device="cpu")
    assert set(psutil.Process().children()) <= children


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_closing_frees_the_model_without_the_garbage_collector(root, name):
    def count():
        return sum(issubclass(type(each), Model) for each in gc.get_objects())

    gc.collect()
    before = count()
    gc.disable()
    try:
        with LLM(root / name, device="cpu") as llm:
            llm.generate([[1, 2, 3]], SamplingParams(max_tokens=2, logits_processor=lambda *_: None))
            assert count() == before + 1
        assert count() == before
    finally:
        gc.enable()


def test_at_the_limit_on_threads_tasks_wait_their_turn(monkeypatch):
    pool, gate = ElasticPool("test", 2), threading.Event()
    pool.submit(gate.wait)
    refuse_threads(monkeypatch)
    task = pool.submit(lambda: "done")
    gate.set()
    assert task.result(30) == "done"


def test_a_gpu_older_than_ampere_is_refused_by_name(tiny_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    with pytest.raises(OptionError, match=r"Tesla T4 is older than Ampere.*device=cpu"):
        LLM(tiny_model)
