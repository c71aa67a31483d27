"""Matches a checkpoint's tensors to those of transformers' model, by transformers' own renamings and conversions."""

import copy
import functools
import glob
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from headlong.layers.weights import Shapes
from headlong.models.fallback.graph import Untraceable
from headlong.models.fallback.skeleton import Skeleton
from headlong.models.fallback.storage import TensorOrigin

_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.(weight|bias)")  # as a `Checkpoint` shows fused experts
# Buffers that older releases saved, and layers for multi-token prediction.
_LEFTOVERS = (r"\.(inv_freq|position_ids|masked_bias|causal_mask|embed_positions|att(n|ention)\.bias)$", r"(^|\.)mtp")


def usual_origins(skeleton: Skeleton) -> dict[str, TensorOrigin]:
    """For dummy weights, which answer to any name."""
    origins = {}
    for name, shape in skeleton.shapes.items():
        if len(shape) == 3 and name.endswith(("up_proj", "down_proj")):
            names = [f"{name}.{expert}.weight" for expert in range(shape[0])]
            origins[name] = TensorOrigin(dict.fromkeys(names, shape[1:]), experts=[[own] for own in names])
        else:
            origins[name] = TensorOrigin({skeleton.tied[name][0]: shape})
    return origins


def match_names(
    skeleton: Skeleton, stored: Shapes, used: Collection[str], *, interleaved: bool
) -> tuple[dict[str, TensorOrigin], list[str]]:
    """The origins of the model's tensors, and patterns for the stored ones that may go unread.

    If the model's experts are `interleaved`, `stored` shows each as [out, in], which is the transpose of the model's.
    """
    module, shapes = skeleton.module, skeleton.shapes
    transforms = get_model_conversion_mapping(module)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def rename(name: str) -> tuple[str, str | None]:
        found: tuple[str, str | None] = rename_source_key(name, renamings, converters, module.base_model_prefix, shapes)
        return (name, None) if found[0] not in shapes and name in shapes else found

    origins, strays = dict[str, TensorOrigin](), []
    converted: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)  # by target, and then by source pattern
    fused: defaultdict[tuple[str, str | None], defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename(name)
        if target in shapes and pattern:
            converted[target].setdefault(pattern, []).append(name)
        elif target in shapes:
            origins[target] = TensorOrigin({name: shapes[target]})
        elif (expert := _EXPERT.fullmatch(name)) and (stack := _stack_of(expert, shapes, rename)):
            fused[stack][expert[2]].append(name)
        else:
            strays.append((name, target))
    for (target, pattern), parts in fused.items():
        origin = _stacked([parts[part] for part in sorted(parts)], stored)  # gates come before ups
        is_turned = interleaved and len(shapes[target]) == 3
        is_turned ^= pattern is not None and _transposes(by_pattern[pattern], origin, shapes[target])
        origins[target] = origin._replace(transposed=is_turned)
    for target, sources in converted.items():
        origins |= _convert(module, by_pattern[next(iter(sources))], target, sources, stored, shapes)
    for name in used:  # a tied tensor is stored once
        if name not in origins and (twin := next((own for own in skeleton.tied[name] if own in origins), None)):
            origins[name] = origins[twin]
    read = {own for name in used if name in origins for own in origins[name].shapes}
    idle = {own for origin in origins.values() for own in origin.shapes} - read
    ignored = [*_LEFTOVERS, *(module._keys_to_ignore_on_load_unexpected or ()), *_extra_layers(module)]
    idle.update(name for name, target in strays if any(re.search(own, x) for own in ignored for x in (name, target)))
    return origins, sorted(map(glob.escape, idle))


def idle_modules(skeleton: Skeleton, used: Collection[str]) -> list[str]:
    """Patterns for all that lies in a module that never runs, such as a vision tower. An adapter may have some too."""
    running = {module for name in used for module in _modules_of(name)}
    outermost = (next((own for own in _modules_of(name) if own not in running), None) for name in skeleton.shapes)
    return sorted({f"{glob.escape(module)}*" for module in outermost if module})


def moved_modules(skeleton: Skeleton, origins: Mapping[str, TensorOrigin]) -> dict[str, str]:
    """Regexes from the checkpoint's names of modules to the model's. Adapters from transformers 4 have the former."""
    current, moves = {module for name in skeleton.shapes for module in _modules_of(name)}, defaultdict(set)
    plain = {name: origin for name, origin in origins.items() if not origin.convert and not origin.experts}
    # In reverse, so that a tied tensor goes by the name that it matched, and not by a twin's.
    for names in {own: name for name, origin in reversed(plain.items()) for own in origin.shapes}.items():
        old, new = (name.split(".")[:-1] for name in names)
        while old[1:] and old[-2:] == new[-2:]:  # one shared part stays, which tells `model.layers` from `model.visual`
            del old[-1], new[-1]
        moves[".".join([*old, ""])].add(".".join([*new, ""]))
    certain = [old for old, new in moves.items() if old and old not in current and len(new) == 1]
    return {f"^{re.escape(old)}": moves[old].pop() for old in sorted(certain, key=len, reverse=True)}


def _modules_of(name: str) -> list[str]:
    return list(accumulate(f"{part}." for part in name.split(".")[:-1]))


def _stack_of(expert: re.Match[str], shapes: Shapes, rename: Any) -> tuple[str, str | None] | None:
    """What `rename` gives for the fused tensor that holds this matrix or bias."""
    leaves = ["down_proj"] if expert[2] == "down" else ["gate_up_proj", "up_proj"]
    names = (f"{expert[1]}.{leaf}{'_bias' * (expert[3] == 'bias')}" for leaf in leaves)
    return next((found for name in names if (found := rename(name))[0] in shapes), None)


def _transposes(converter: Any, origin: TensorOrigin, shape: tuple[int, ...]) -> bool:
    """For a converter of fused experts, which are read one by one, and so cannot be given to it."""
    step, *others = converter.operations
    if others or type(step) is not Transpose or {step.dim0, step.dim1} != {1, 2}:
        raise Untraceable(f"its fused experts need a conversion that is not supported ({type(step).__name__})")
    return not getattr(step, "check_dims", False) or _expert_shape(origin) != shape[1:]


def _expert_shape(origin: TensorOrigin) -> tuple[int, int]:
    parts = [origin.shapes[name] for name in origin.experts[0]]
    return sum(part[0] for part in parts), parts[0][-1]


def _stacked(parts: Sequence[Sequence[str]], stored: Shapes) -> TensorOrigin:
    """`parts` has each projection's matrices, by expert."""
    if len({*map(len, parts)}) > 1:
        raise Untraceable(f"the checkpoint has {parts[0][0]} and {parts[-1][0]} for different numbers of experts")
    return TensorOrigin({name: stored[name] for part in parts for name in part}, experts=list(zip(*parts, strict=True)))


def _convert(
    module: Any, converter: Any, target: str, sources: dict[str, list[str]], stored: Shapes, shapes: Shapes
) -> dict[str, TensorOrigin]:
    """The origins of all that one converter makes from these tensors."""
    steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
    if steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
        return {target: _stacked([sources[own] for own in converter.source_patterns if own in sources], stored)}
    inputs = [(pattern, name) for pattern, names in sources.items() for name in names]

    def run(*tensors: Tensor) -> dict[str, Tensor]:
        own = copy.deepcopy(converter)
        for (pattern, name), x in zip(inputs, tensors, strict=True):
            own.add_tensor(target, name, pattern, functools.partial(torch.as_tensor, x))
        results = own.convert(target, model=module, config=module.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}

    own_shapes = {name: stored[name] for _, name in inputs}
    try:
        made = run(*(torch.empty(shape, device="meta") for shape in own_shapes.values()))
    except Exception as error:
        raise Untraceable(f"{inputs[0][1]} cannot be converted to {target}: {error}") from error
    if wrong := [name for name, x in made.items() if name in shapes and x.shape != shapes[name]]:
        raise Untraceable(f"{inputs[0][1]} does not give {wrong[0]} the shape that config.json implies")
    return {name: TensorOrigin(own_shapes, lambda *tensors, name=name: run(*tensors)[name]) for name in made}


def _extra_layers(module: Any) -> list[str]:
    """Layers for multi-token prediction that are numbered on from the last."""
    config = module.config.get_text_config()
    count = getattr(config, "num_nextn_predict_layers", None) or 0
    return [rf"\.layers\.{config.num_hidden_layers + index}\." for index in range(count)]
