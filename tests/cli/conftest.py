import json
from typing import NamedTuple

import pytest

from headlong.cli.main import main
from tests.tiny import save_byte_tokenizer

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def model(tmp_path):
    """A model without weights or an EOS, whose tokens are the 256 bytes."""
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return save_byte_tokenizer(folder)


@pytest.fixture
def tiny(model):
    """The arguments that load `model`."""
    return [str(model), "--load-format", "dummy", "--device", "cpu", "--threads", "1"]


@pytest.fixture
def served(monkeypatch):
    """The models and the server's options, for each time that a command would have begun to serve."""
    calls = []
    monkeypatch.setattr("headlong.server.run.serve", lambda *args: calls.append(args))
    return calls


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run
