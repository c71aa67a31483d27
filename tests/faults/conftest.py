import pytest

from tests.api.conftest import gate  # noqa: F401
from tests.api.test_async_llm import vast_model  # noqa: F401
from tests.server.conftest import tiny_folder  # noqa: F401
from tests.server.harness import serve_in_thread


@pytest.fixture(scope="session")
def api(tiny_folder):  # noqa: F811
    """A real tokenizer before random weights."""
    with serve_in_thread(tiny_folder, load_format="dummy", threads=1, kv_cache_tokens=4096) as api:
        yield api
