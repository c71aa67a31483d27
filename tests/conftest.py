import logging
import os
import shutil
import signal

import pytest
import torch

from headlong.loader.files import locate_model
from headlong.runner.machine import usable_cores
from tests.tiny import save_byte_tokenizer, save_llama


def pytest_configure():
    # A shell's background jobs ignore SIGINT, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not torch.cuda.is_available():  # Triton reads this as it is imported, which transformers may do for any test
        os.environ["TRITON_INTERPRET"] = "1"
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):  # PyTorch's threads would spin on others' cores
        torch.set_num_threads(threads := max(1, usable_cores() // workers))
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))


@pytest.fixture(autouse=True)
def unset_log_level():
    """`serve` sets one, and the lines of a later start would then go to the log instead of standard error."""
    logging.getLogger("headlong").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random Llama with a byte tokenizer and no EOS."""
    return save_byte_tokenizer(save_llama(tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="session")
def smol_model():
    """The folder of a real model, downloaded on first use."""
    return locate_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, weights=True)


@pytest.fixture
def tiny_copy(tiny_model, tmp_path):
    """A copy of `tiny_model` that the test may change."""
    return shutil.copytree(tiny_model, tmp_path / "llama")


@pytest.fixture
def never_late(monkeypatch):
    """Each step of an engine in this process waits for its masks and processors, so no clock decides what it holds."""
    monkeypatch.setattr("headlong.engine.structured_output._SHORTEST_WAIT", 60)
