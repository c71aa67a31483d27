import threading

import pytest

from headlong import LLM, Executor
from headlong.runner.model_runner import ModelRunner


@pytest.fixture(scope="session")
def llm(tiny_model):
    with LLM(tiny_model, device="cpu", threads=1) as llm:
        yield llm


@pytest.fixture
def gate(monkeypatch):
    """Makes the engines that start from now on wait before each step. `gate.release(n)` lets `n` steps run."""
    gate = threading.Semaphore(0)

    class GatedRunner(ModelRunner):
        def forward(self, plan):
            assert gate.acquire(timeout=60), "the test never let this step run"
            super().forward(plan)

    monkeypatch.setattr("headlong.runner.model_runner.ModelRunner", GatedRunner)
    return gate


@pytest.fixture
def executor(tiny_model, gate):
    """Held by `gate`, with room for two requests that run and one that waits."""
    options = {"max_num_seqs": 2, "max_queued_requests": 1, "speculate": "off"}  # so that a step is a token
    with Executor(tiny_model, device="cpu", threads=1, **options) as executor:
        yield executor
        gate.release(10_000)
