"""llama.cpp's architectures. Each is a function from a file's `Settings` to a `Recipe`, listed in `config.py`."""

from collections.abc import Mapping
from typing import NamedTuple

from headlong.loader.gguf.settings import Json


class Recipe(NamedTuple):
    """How a file becomes a model of one of our families. It is plain data, since the server's process has no torch."""

    config: Json  # as in config.json
    names: Mapping[str, str]  # of tensors
    mtp_names: Mapping[str, str] = {}  # in layers for multi-token prediction (MTP), which are left out without them
    interleaved: bool = False  # the converter has put the two halves of each query and key in pairs
    plus_one: str = ""  # a regex for the norms to whose gains it has added 1
    fused_qkv: bool = False  # the family takes attn_qkv whole
