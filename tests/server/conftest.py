import json
import shutil

import pytest
import tokenizers

from tests.server.harness import MODEL, serve_in_thread


@pytest.fixture(scope="session")
def api():
    """The real model, with room for three requests that run and two that wait."""
    with serve_in_thread(MODEL, max_num_seqs=3, max_queued_requests=2, max_num_batched_tokens=64) as api:
        yield api


@pytest.fixture(scope="session")
def tiny_folder(smol_model, tmp_path_factory):
    """A one-layer model for dummy weights, with a vast context and a tokenizer that adds a BOS."""
    folder = tmp_path_factory.mktemp("tiny")
    config = json.loads((smol_model / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 2**17}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copyfile(smol_model / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = tokenizers.Tokenizer.from_file(str(smol_model / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def tiny_api(tiny_folder):
    """Its cache, and so its context, holds 256 tokens."""
    with serve_in_thread(tiny_folder, load_format="dummy", kv_cache_tokens=256) as api:
        yield api
