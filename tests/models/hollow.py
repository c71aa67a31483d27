"""Checkpoints of full size that take no room: their files are headers, over holes.

A tensor is a shape in bfloat16, or a type and then a shape.
"""

import json
import math
import re
from collections import defaultdict

from headlong.kernels.cpu import CpuKernels
from headlong.layers.weights import Weights
from headlong.loader.checkpoint import open_checkpoint
from headlong.loader.config import read_config
from headlong.models.base import Lengths

SIZES = {"BF16": 2, "F32": 4, "I32": 4, "F8_E4M3": 1, "U8": 1}


def _typed(entry):
    return entry if entry and isinstance(entry[0], str) else ("BF16", *entry)


def count_values(tensors):
    return sum(math.prod(_typed(entry)[1:]) for entry in tensors.values())


def count_bytes(tensors):
    return sum(SIZES[kind] * math.prod(shape) for kind, *shape in map(_typed, tensors.values()))


def _save(path, tensors, values):
    header, end = {}, 0
    for name, entry in tensors.items():
        kind, *shape = _typed(entry)
        start, end = end, end + SIZES[kind] * math.prod(shape)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        for name, own in header.items():
            if data := values(name):
                file.seek(8 + len(text) + own["data_offsets"][0])
                file.write(data)


def declare(folder, config, tensors, values=lambda name: None):
    """Builds the model, which must take exactly these tensors. `values` gives the bytes of those that 0 would spoil.

    Each layer has a file, as Linux may refuse to map one that is larger than its memory.
    """
    files = defaultdict(dict)
    for name, entry in tensors.items():
        files[re.sub(r"(?<=\d)\..*", "", name) + ".safetensors"][name] = entry
    for file, own in files.items():
        _save(folder / file, own, values)
    index = {name: file for file, own in files.items() for name in own}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config))
    family, config = read_config(folder)
    source = open_checkpoint(folder, family, config, None)
    model = family(config, weights := Weights(source, CpuKernels(1)), Lengths(64, 64))
    source.check_all_used(model.parameters, config.unused)
    return model, weights


def within(prefix, tensors):
    return {prefix + name: shape for name, shape in tensors.items()}


def plain(name, *shape):
    return {f"{name}.weight": shape}


def mlp(hidden, width, write=plain, names=("gate_proj", "up_proj", "down_proj")):
    return write(names[0], width, hidden) | write(names[1], width, hidden) | write(names[2], hidden, width)
