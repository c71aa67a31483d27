"""A GGUF file's tensors, under the families' names and in their layouts."""

import re
from collections import defaultdict
from collections.abc import Mapping

from headlong.loader.gguf.config import read_recipe
from headlong.loader.gguf.header import GgufHeader
from headlong.loader.gguf.restore import Views, restore_layer
from headlong.loader.gguf.views import View
from headlong.types.errors import ModelError

_NAME = re.compile(r"(?:((?:\w+\.)?blk)\.(\d{1,9})\.)?(.*)", re.ASCII | re.DOTALL)


def view_tensors(header: GgufHeader) -> Views:
    """Tensors that are missing, or that the model has no place for, are left for the checkpoint to report."""
    file, recipe = read_recipe(header)
    layers: defaultdict[tuple[str, int], Views] = defaultdict(dict)  # the embedding, last norm and head are ("", 0)
    for name, stored in header.tensors.items():
        if name not in file.used:
            [(stack, number, part), *_] = _NAME.findall(name)
            layers[stack, int(number or 0)][part] = View(stored)

    views: Views = {}
    mtp_layers = range(file.layers, file.count_blocks())
    for (stack, number), layer in layers.items():
        if not (names := recipe.mtp_names if number in mtp_layers else recipe.names):
            continue
        restore_layer(layer, number, file, recipe)
        for part, view in layer.items():
            if not (usual := _look_up(names, f"{stack}.{{layer}}.{part}" if stack else part)):
                path, family = view.stored.path, recipe.config["model_type"]
                raise ModelError(f"{path}: the tensor {view.stored.name} is not supported in a {family} model")
            is_stack = "{expert}" in usual and len(view.shape) == (2 if part.endswith(".bias") else 3)
            for expert, member in enumerate(map(view.member, range(view.shape[0])) if is_stack else [view]):
                views[usual.format(layer=number, depth=number - mtp_layers.start, expert=expert)] = member
    return views


def _look_up(names: Mapping[str, str], name: str) -> str | None:
    stem, _, leaf = name.rpartition(".")
    return names.get(name) or (f"{names[stem]}.{leaf}" if stem in names and leaf in ("weight", "bias") else None)
