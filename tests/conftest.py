import pytest

from headlong.models.files import locate_model
from tests.tiny import save_byte_tokenizer, save_llama


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random Llama with a byte tokenizer and no EOS. Copy it before you change it."""
    return save_byte_tokenizer(save_llama(tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="session")
def smol_model():
    """The folder of a real model, downloaded on first use."""
    return locate_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, weights=True)
