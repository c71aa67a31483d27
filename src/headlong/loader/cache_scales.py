"""Gives each layer the scales of its FP8 KV cache: the checkpoint's, or else those that its weights imply."""

import math
import re
from collections.abc import Mapping
from typing import TypeAlias

import torch

from headlong.layers.attention import CrossAttention
from headlong.layers.cache_scales import Caching, scale_for
from headlong.loader.tensor_files import TensorFiles
from headlong.models.base import Model
from headlong.models.encoder_decoder import EncoderDecoder

StoredScales: TypeAlias = Mapping[tuple[int, str], float]  # by decoder layer, and "k" or "v"

# As llm-compressor, ModelOpt, AutoFP8 and Quark name them.
STORED_SCALE = re.compile(
    r"(?!.*encoder|mtp)[\w.]*?(?P<layer>\d+)\.(?:self_attn|attn)\.(?:\w+\.)?(?P<of>k|v|kv)(?:_scale|_proj\.output_scale)"
)


def read_stored_scales(files: TensorFiles) -> StoredScales:
    """Per-head scales are reduced to their maximum. A scale that is not positive counts as absent."""
    scales: dict[tuple[int, str], float] = {}
    for found in filter(None, map(STORED_SCALE.fullmatch, files.headers)):
        if (stored := files.view(found[0])).numel() and 0 < (scale := float(stored.float().max())) < math.inf:
            scales |= {(int(found["layer"]), part): scale for part in found["of"]}
    return scales


def scale_caches(model: Model, cache_dtype: torch.dtype) -> bool:
    """Returns whether any scale changed."""
    if cache_dtype is not torch.float8_e4m3fn:
        return False
    model.measure_caches()
    stored, changed = model.parameters.cache_scales, False
    encoder = model if isinstance(model, EncoderDecoder) else None
    blocks = [(index, model.layers[index]) for index in model.own_layers]
    for index, block in blocks + [(-1, block) for block in (encoder.encoder_layers if encoder else ())]:
        for norm, layer in block.sublayers:
            if isinstance(layer, Caching):
                own, source = (
                    (-1, encoder.encoder_norm) if encoder and isinstance(layer, CrossAttention) else (index, norm)
                )
                bounds = zip("kv", layer.cache_bounds(source), strict=True)
                key, value = (stored.get((own, part)) or scale_for(bound) for part, bound in bounds)
                changed |= layer.cache_scales != (key, value)
                layer.cache_scales = key, value
    return changed
