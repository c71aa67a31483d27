import json

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from headlong.inputs.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def smol(smol_model):
    return Tokenizer.load(smol_model)


@pytest.fixture(scope="session")
def smol_oracle(smol_model):
    return AutoTokenizer.from_pretrained(smol_model)


@pytest.fixture(scope="session")
def write_pieces(tmp_path_factory):
    """Writes a tiny sentencepiece-style tokenizer that adds a BOS (1), with byte `b` at id `3 + b`."""

    def write(edit=None, **config):
        merges = [("▁", "a"), ("h", "e"), ("▁", "t"), ("▁t", "he"), ("a", "b"), ("▁", "▁")]
        tokens = [
            "<unk>",
            "<s>",
            "</s>",
            *(f"<0x{byte:02X}>" for byte in range(256)),
            *"▁abehté",
            *map("".join, merges),
        ]
        backend = tokenizers.Tokenizer(
            models.BPE({token: id for id, token in enumerate(tokens)}, merges, unk_token="<unk>", byte_fallback=True)
        )
        backend.add_special_tokens(tokens[:3])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
        )
        if edit:
            edit(backend)
        folder = tmp_path_factory.mktemp("pieces")
        backend.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", **config}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return folder

    return write


@pytest.fixture(scope="session")
def pieces(write_pieces):
    return Tokenizer.load(write_pieces())


@pytest.fixture(scope="session")
def pieces_oracle(write_pieces):
    return AutoTokenizer.from_pretrained(write_pieces())


@pytest.fixture(params=["smol", "pieces"])
def pair(request):
    """Each kind of tokenizer, and transformers' reading of the same files."""
    return request.getfixturevalue(request.param), request.getfixturevalue(f"{request.param}_oracle")
