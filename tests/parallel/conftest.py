import contextlib
import shutil

import pytest

from headlong import LLM, SamplingParams
from tests.parallel.harness import ENDLESS, EXACT, PROMPT, TOKENS, Job, Network, free_port
from tests.tiny import edit_json


@pytest.fixture(scope="session")
def long_model(tiny_model, tmp_path_factory):
    """A request to it can go on for minutes."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("long") / "llama")
    edit_json(folder / "config.json", max_position_embeddings=ENDLESS + 100)
    return folder


@pytest.fixture(scope="session")
def alone(long_model):
    """What one rank makes of `PROMPT`."""
    with LLM(long_model, **EXACT) as llm:
        return llm.generate(PROMPT, SamplingParams(max_tokens=TOKENS, temperature=0))[0].outputs[0]


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(cleanup, tmp_path_factory):
    def start(*command, **variables):
        job = Job(tmp_path_factory.mktemp("job"), *command, **variables)
        cleanup.callback(job.kill)
        return job

    return start


@pytest.fixture
def start_ranks(start):
    """A launcher that ends no rank itself, and so shows what each does on its own."""

    def start_ranks(*commands):
        shared = {"WORLD_SIZE": len(commands), "LOCAL_WORLD_SIZE": len(commands), "MASTER_PORT": free_port()}
        return [start(*command, RANK=rank, LOCAL_RANK=rank, **shared) for rank, command in enumerate(commands)]

    return start_ranks


@pytest.fixture
def network(cleanup):
    return Network(cleanup)
