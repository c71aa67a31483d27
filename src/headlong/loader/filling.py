"""Weight loading: fills the parameters that a model has declared, from a checkpoint.

Every write is in place, as CUDA graphs and recordings hold addresses. So a live model can be filled again.
"""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from headlong.kernels.data import PANEL
from headlong.kernels.weights import QuantizedRows
from headlong.layers.weights import MatrixParameter, Parameters, Shapes, TensorParameter, WeightPart
from headlong.loader.checkpoint import Checkpoint
from headlong.types.errors import ModelError

_SLAB = 1 << 24  # the most values in transit between a file and a matrix


def fill(parameters: Parameters, source: Checkpoint) -> None:
    """Fills them all, from the checkpoint with which they were declared."""
    _plan(parameters, source, parameters.shapes, keeps_scales=False)()


def plan_refill(
    parameters: Parameters, source: Checkpoint, unused: Sequence[str], *, partial: bool
) -> Callable[[], None]:
    """Checks another checkpoint, and returns the function that fills from it. If `partial`, it may lack tensors.

    It may always lack those that the model itself does not use, as a trainer's lacks the MTP layer.
    """
    source.check_all_used(parameters, unused)
    needed = set(parameters.shapes).difference(*(fnmatch.filter(parameters.shapes, pattern) for pattern in unused))
    given = {
        name: shape for name, shape in parameters.shapes.items() if source.has(name) or (name in needed and not partial)
    }
    for name, shape in given.items():
        source.dtype_of(name, shape)
    for name, original in parameters.ties.items():
        if source.differs(name, original):
            raise ModelError(f"{name} is tied to {original} in this model; give that, and the same values or none")
    return _plan(parameters, source, given, keeps_scales=not needed.issubset(given))


def _plan(parameters: Parameters, source: Checkpoint, given: Shapes, *, keeps_scales: bool) -> Callable[[], None]:
    writes = []
    for matrix in parameters.matrices:
        for start, slab in _slabs(matrix.parts, max(1, _SLAB // matrix.matrix.in_features // PANEL) * PANEL):
            if _is_given([part.name for part in slab], given):
                for name, _, outputs, _, transposed in slab if matrix.format else ():
                    if source.format_of(name, transposed=transposed, outputs=outputs) != matrix.format:
                        raise ModelError(f"{name} is held as {matrix.matrix.kind}, and must be quantized in that way")
                writes.append(functools.partial(_write_rows, matrix, start, slab))
    writes += [functools.partial(_write_whole, each) for each in parameters.tensors if _is_given(each.shapes, given)]

    def write_all() -> None:
        for write in writes:
            write(source)
        kept = parameters.cache_scales if keeps_scales else {}
        parameters.cache_scales = {**kept, **source.cache_scales}

    return write_all


def _is_given(names: Iterable[str], given: Shapes) -> bool:
    """For tensors that are written together: whether all are given, or else none."""
    example = {name in given: name for name in names}
    if len(example) > 1:
        raise ModelError(f"{example[True]} is stored together with {example[False]}, so both must be given")
    return True in example


def _slabs(parts: Sequence[WeightPart], step: int) -> Iterator[tuple[int, list[WeightPart]]]:
    """Splits the fused outputs into slabs, and yields each one's first output with the parts' pieces of it.

    A slab starts at a multiple of PANEL. It ends with a part where it can, as joining parts would copy them.
    """
    offsets = list(accumulate((len(part.spans[0]) for part in parts), initial=0))
    cuts = {*range(0, offsets[-1], step), *(offset for offset in offsets if offset % PANEL == 0), offsets[-1]}
    for start, end in pairwise(sorted(cuts)):
        spans = [part.spans[0][max(0, start - at) : max(0, end - at)] for part, at in zip(parts, offsets, strict=False)]
        yield start, [part._replace(outputs=own) for part, own in zip(parts, spans, strict=True) if own]


def _write_rows(parameter: MatrixParameter, start: int, slab: Sequence[WeightPart], source: Checkpoint) -> None:
    matrix, _, kernels, dtype, format = parameter
    if format:
        fields = zip(*(source.read_quantized(part.name, part.spans[0])[1:] for part in slab), strict=True)
        values, *others = fields
        rows = QuantizedRows(format, _join(values), *(None if each[0] is None else _join(each) for each in others))
        kernels.fill_matrix(matrix, start, rows, slab[0].spans[1].start)
    else:
        kernels.fill_matrix(matrix, start, _join([_read(source, part, kernels.device, dtype) for part in slab]))


def _write_whole(parameter: TensorParameter, source: Checkpoint) -> None:
    parameter.store(parameter.transform(*(source.read(name, shape).cpu() for name, shape in parameter.shapes.items())))


def _read(source: Checkpoint, part: WeightPart, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    index = tuple(slice(span.start, span.stop) for span in (part.spans[::-1] if part.transposed else part.spans))
    piece = source.read(part.name, part.shape, index).to(device, dtype)
    return piece.T if part.transposed else piece


def _join(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat([*pieces]) if pieces[1:] else pieces[0]
