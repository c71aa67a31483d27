"""Puts images into the language model's batch: their embeddings, their positions, and what their tokens see.

A step that has images' rows runs eagerly, so no CUDA graph or recording of text has a trace of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.models.base import Model
from headlong.runner.prompts import Chunk
from headlong.runner.transfers import to_device
from headlong.runner.vision import TowerPass
from headlong.types.images import ImageSpan, VisionInfo


class ImageRows(NamedTuple):
    """The tokens of one image that a chunk has."""

    span: ImageSpan
    tokens: range  # among the image's own
    rows: NDArray[np.int64]  # in the step
    position: int  # of the image's first token


def find_image_rows(chunks: Sequence[Chunk]) -> list[ImageRows]:
    found = []
    for admission, first_row, indices in chunks:
        assert admission.inputs is not None
        for span in admission.inputs.images:
            if span.start >= indices.stop or span.end <= indices.start:
                continue
            own = span.start + np.add.outer(span.stride * np.arange(span.rows), np.arange(span.columns)).flatten()
            first, end = np.searchsorted(own, [indices.start, indices.stop]).tolist()
            position = admission.inputs.positions[span.start] if admission.inputs.positions else span.start
            rows = own[first:end] - indices.start + first_row
            found += [ImageRows(span, range(first, end), rows, position + admission.position_offset)] * (first < end)
    return found


def add_images(
    batch: Batch, images: Sequence[ImageRows], model: Model, vision: VisionInfo, tower: TowerPass | None
) -> Batch:
    """`tower` is None in a pipeline stage that takes none of its outputs. The slots' own rows are left as they are."""
    assert model.tower is not None and batch.embeddings is not None
    device, rows = model.kernels.device, batch.rows
    own = to_device(np.concatenate([each.rows for each in images]), device)
    if tower:
        outputs = torch.cat([tower.outputs[each.span.key][each.tokens.start : each.tokens.stop] for each in images])
        first, *others = outputs.split(model.config.hidden_size, dim=1)
        batch.embeddings[own] = first
        additions = [first.new_zeros(batch.embeddings.shape).index_copy_(0, own, other) for other in others]
        # An id beyond the vocabulary takes its row from `embeddings`, as a soft prompt's does.
        rows = rows._replace(token=rows.token.index_fill(0, own, model.config.vocab_size))
        batch = batch._replace(additions=additions)
    if vision.has_mrope:
        batch = batch._replace(rotations=_mix_rotations(model, rows.position, own, images))
        rows = rows._replace(position=torch.arange(len(rows.position), dtype=torch.int32, device=device))
    if vision.is_bidirectional:
        ends = np.concatenate([np.full(len(each.rows), each.span.end, np.int32) for each in images])
        visible = rows.visible.index_copy(0, own, to_device(ends, device))
        batch = batch._replace(visible_in_windows=visible)
        rows = rows if model.tower.sees_only_in_windows else rows._replace(visible=visible)
    return batch._replace(rows=rows)


def _mix_rotations(model: Model, positions: Tensor, own: Tensor, images: Sequence[ImageRows]) -> Tensor:
    """Multimodal RoPE: each rotary pair of an image's token turns by its time, its row or its column."""
    assert model.tower is not None
    table, by_axis = model.mrope_table, []
    for each in images:
        row, column = np.divmod(np.array(each.tokens), each.span.columns)
        by_axis.append(each.position + np.stack([0 * row, row, column], axis=1))
    by_pair = np.concatenate(by_axis)[:, model.tower.mrope_axes(table.shape[1] // 2) * 2]
    return table.index_select(0, positions).index_copy_(0, own, table.gather(0, to_device(by_pair, table.device)))
