"""Counts the sizes of a loaded model's weights and KV cache entries, in the formats in which they are held."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from headlong.kernels.weights import Matrix
from headlong.layers.attention import Attention, SharedAttention
from headlong.layers.experts import Experts
from headlong.layers.latent_attention import LatentAttention
from headlong.models.base import Model
from headlong.runner.shard import dtype_name
from headlong.types.messages import AttentionSizes, MatrixSizes, Sizes


class _Use(NamedTuple):
    matrix: Matrix
    members: int = 1  # matrices in the stack
    share: float = 1.0  # the fraction of them that one token uses


def count_sizes(model: Model, cache_dtype: torch.dtype) -> Sizes | None:
    config, kernels = model.config, model.kernels
    is_whole = model.tp_group.alone and model.is_first and model.is_last and kernels.expert_kernels is kernels
    if not is_whole or config.encoder is not None or config.pooler or config.is_traced:
        return None
    return Sizes(
        layers=_sum_up(_layer_matrices(model), kernels.dtype),
        head=_sum_up([_Use(model.lm_head.weight)], kernels.dtype),
        attention=list(_attention_sizes(model, cache_dtype)),
        dtype=dtype_name(kernels.dtype),
        state_bytes=sum(state.size for state in model.states(model.own_layers)) * torch.float32.itemsize,
    )


def _attention_sizes(model: Model, cache_dtype: torch.dtype) -> Iterator[AttentionSizes]:
    for _, layer in (each for block in model.layers for each in block.sublayers):
        if isinstance(layer, Attention | SharedAttention | LatentAttention):
            shape = layer.cache.shape
            if isinstance(layer, LatentAttention):  # a latent is both key and value
                multiplications = layer.own_heads * (shape.key_dim + 2 * shape.value_dim)
            else:
                multiplications = layer.o_proj.weight.in_features // shape.value_dim * (shape.key_dim + shape.value_dim)
            yield AttentionSizes(layer.cache.kind.window, shape.size * cache_dtype.itemsize, multiplications)


def _layer_matrices(model: Model) -> Iterator[_Use]:
    projections = model.projections[: model.tower.first_projection if model.tower else None]
    joined = {id(each.matrix): each.matrix for each in projections if each.matrix}  # several may share one
    yield from map(_Use, joined.values())
    for _, layer in (each for block in model.layers for each in block.sublayers):
        if isinstance(layer, Experts):
            count = layer.router.weight.out_features
            yield from (_Use(stack, count, layer.router.top_k / count) for stack in layer.mlps[:2])
        elif isinstance(layer, LatentAttention):
            yield from (_Use(each.weight, layer.own_heads) for each in (layer.absorb, layer.expand))


def _sum_up(uses: Iterable[_Use], dtype: torch.dtype) -> list[MatrixSizes]:
    values, held = Counter[tuple[str, float]](), Counter[tuple[str, float]]()
    for matrix, members, share in uses:
        for _, piece in matrix.pieces:
            kind = _format(piece, dtype), share
            values[kind] += members * piece.out_features * piece.in_features
            held[kind] += piece.nbytes
    return [MatrixSizes(format, count, held[format, share], share) for (format, share), count in values.items()]


def _format(matrix: Matrix, dtype: torch.dtype) -> str:
    if matrix.group:  # a GPU dequantizes group-quantized weights before it multiplies
        return dtype_name(dtype)
    return matrix.kind or dtype_name(matrix.data.dtype)
