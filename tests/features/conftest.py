import pytest

from headlong import LLM, Executor
from tests.features.oracle import EXACT, load


@pytest.fixture(scope="session")
def llm(tiny_model):
    with LLM(tiny_model, **EXACT) as llm:
        yield llm


@pytest.fixture
def executor(tiny_model):
    with Executor(tiny_model, **EXACT) as executor:
        yield executor


@pytest.fixture(scope="session")
def oracle(tiny_model):
    return load(tiny_model)


@pytest.fixture(scope="session")
def smol(smol_model):
    with LLM(smol_model, max_model_len=512, kv_cache_tokens=4096, **EXACT) as llm:
        yield llm


@pytest.fixture(scope="session")
def smol_oracle(smol_model):
    return load(smol_model)
