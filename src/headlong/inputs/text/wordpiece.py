"""Makes a tokenizer.json from vocab.txt, which is all that older checkpoints of BERT and its kin have."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from headlong.inputs.text.pipelines import choose_class
from headlong.loader.files import WORDPIECE_FILE, read_text
from headlong.types.errors import ModelError

WORDPIECE_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}


def has_wordpiece_file(folder: Path, config: Mapping[str, Any], model_config: Mapping[str, Any]) -> bool:
    """The file does not say how text is split, so the class must."""
    name = choose_class(config, model_config) or str(model_config.get("model_type"))
    return name.lower() in ("bert", "distilbert") and (folder / WORDPIECE_FILE).exists()


def convert_wordpiece_file(folder: Path, config: Mapping[str, Any], named_tokens: Mapping[str, str]) -> str:
    lines = read_text(path := folder / WORDPIECE_FILE).removesuffix("\n").split("\n")
    vocab = {token: id for id, token in enumerate(lines)}
    unknown, first, last = (named_tokens[f"{role}_token"] for role in ("unk", "cls", "sep"))
    if missing := {unknown, first, last} - vocab.keys():
        raise ModelError(f"{path} lacks the token {min(missing)}")
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars") is not False,
        strip_accents=None if config.get("strip_accents") is None else bool(config["strip_accents"]),
        lowercase=config.get("do_lower_case") is not False,
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.post_processor = processors.BertProcessing((last, vocab[last]), (first, vocab[first]))
    return backend.to_str()
