"""Makes a tokenizer.json from vocab.json and merges.txt, which are all that older checkpoints such as OPT's have."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from headlong.inputs.text.pipelines import choose_class
from headlong.loader.files import BPE_FILES, read_json, read_text, uses_bpe_files
from headlong.types.errors import ModelError

_CLASSES = ("GPT2", "Qwen2", "Roberta")  # the files do not say how text is split, so the class must


def has_bpe_files(folder: Path, config: Mapping[str, Any], model_config: Mapping[str, Any]) -> bool:
    return uses_bpe_files(glob.glob("*", root_dir=folder)) and choose_class(config, model_config) in _CLASSES


def convert_bpe_files(folder: Path) -> str:
    vocab, listed = (folder / name for name in BPE_FILES)
    merges = [line.split(" ") for line in read_text(listed).split("\n") if line and not line.startswith("#version")]
    if any(len(pair) != 2 for pair in merges):
        raise ModelError(f"{listed} is damaged: each line must hold two tokens")
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    steps = dict.fromkeys(("pre_tokenizer", "post_processor", "decoder"), byte_level)
    return msgspec.json.encode(steps | {"model": {"type": "BPE", "vocab": read_json(vocab), "merges": merges}}).decode()
