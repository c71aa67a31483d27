import shutil

import pytest
import tokenizers

from tests.cli.adapters import save_adapter
from tests.server.harness import serve_in_thread
from tests.tiny import LLAMA, edit_json


@pytest.fixture(scope="session")
def coder_folder(tiny_model, tmp_path_factory):
    """`tiny_model` with a BOS (256), and with Qwen's fill-in-the-middle tokens from 257 on."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("coder") / "llama")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<s>"])
    backend.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", tokenizer_class="PreTrainedTokenizerFast")
    return folder


@pytest.fixture(scope="session")
def coder(coder_folder, tmp_path_factory):
    """Its context holds 512 tokens. It has the adapters a and b, and a slot for one."""
    root = tmp_path_factory.mktemp("adapters")
    adapters = {name: str(save_adapter(root / name, LLAMA["hidden_size"], seed)) for seed, name in enumerate("ab")}
    with serve_in_thread(coder_folder, threads=1, lora_modules=adapters, max_loras=1) as api:
        yield api
