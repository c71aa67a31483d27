"""A checkpoint's quantized formats on a CPU, against the weights that `QuantFormat` says they stand for."""

import pytest
import torch

from headlong.kernels.cpu import CpuKernels
from headlong.kernels.weights import QuantFormat, QuantizedRows
from tests.kernels.test_quantized import assert_same_sums, exact_inputs, widened
from tests.models.quantized_files import FP4_VALUES

FP8, INPUTS = torch.float8_e4m3fn, 400
ORDER = tuple(torch.randperm(INPUTS, generator=torch.Generator().manual_seed(0)).tolist())
FORMATS = {
    "mxfp4": QuantFormat("mxfp4", 32),
    "nvfp4": QuantFormat("nvfp4", 16),
    "int4": QuantFormat("int4", 128, scale_dtype=torch.float16),
    "int4, symmetric": QuantFormat("int4", 32, scale_dtype=torch.bfloat16, symmetric=True),
    "int4 in small groups": QuantFormat("int4", 8),
    "int4, act-order": QuantFormat("int4", 64, ORDER),
    "int8 by output": QuantFormat("int8", 512),
    "fp8 by output": QuantFormat("fp8"),
    "fp8 by block": QuantFormat("fp8", 128, scale_dtype=torch.bfloat16),
    "fp8, act-order": QuantFormat("fp8", 32, ORDER),
}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def finite_fp8(*shape):
    return (torch.randint(127, shape) + 128 * torch.randint(2, shape)).byte().view(FP8)


def random_rows(format, outputs, code=None):
    """Any values, scales and zeros, and the weights that they stand for, with the inputs in the model's order."""
    kind, own = format.kind, torch.arange(INPUTS) // (format.group or INPUTS)
    shape, levels = (outputs, int(own[-1]) + 1), 256 if kind == "int8" else 16
    values = finite_fp8(outputs, INPUTS) if kind == "fp8" else torch.randint(levels, (outputs, INPUTS)).byte()
    if code is not None:
        values.fill_(code)
    if kind == "mxfp4":
        rows = QuantizedRows(format, values, torch.randint(118, 130, shape).byte())
        weight = FP4_VALUES[values.long()] * 2 ** (rows.scales[:, own] - 127.0)
    elif kind == "nvfp4":
        rows = QuantizedRows(format, values, finite_fp8(*shape), None, torch.rand(outputs))
        weight = FP4_VALUES[values.long()] * rows.scales.float()[:, own] * rows.factors[:, None]
    else:
        zeros = torch.full(shape, levels // 2) if format.symmetric else torch.randint(levels, shape)
        scales = (torch.randn(shape) / 100).to(format.scale_dtype).float()
        rows = QuantizedRows(format, values, scales, None if kind == "fp8" else zeros.byte())
        weight = (values.float() - (0 if kind == "fp8" else zeros[:, own])) * scales[:, own]
    return rows, weight[:, torch.tensor(format.order).argsort()] if format.order else weight


def keep(kernels, members, inputs=range(INPUTS)):
    format, outputs = kernels.stack_format({rows.format for rows in members}, inputs), len(members[0].values)
    stack = kernels.allocate_matrix(outputs, inputs, format, (len(members),))
    stack.data.fill_(0x55)  # as if it were filled before
    for index, (format, *tensors) in enumerate(members):
        for start in range(0, outputs, 32):
            slab = QuantizedRows(format, *(None if each is None else each[start : start + 32] for each in tensors))
            kernels.fill_matrix(stack.member(index), start, slab, inputs.start)
    return stack


def lossless_inputs(rows, width, format):
    """Rounding leaves them alone, however the inputs fall into blocks."""
    return 127 * torch.randint(-1, 2, (rows, width)).float() if format.order else exact_inputs(rows, width)


@each_format
@pytest.mark.parametrize("inputs", [range(INPUTS), range(192, 384), range(45, 290), range(300, 301)], ids=str)
def test_rows_keep_their_values_however_they_are_cut(cpu_kernels, format, inputs):
    rows, weight = random_rows(format, 83)
    matrix, own = keep(cpu_kernels, [rows], inputs).member(0), weight[:, inputs]
    assert torch.equal(widened(cpu_kernels, matrix), own)
    x = lossless_inputs(9, len(inputs), format)
    assert_same_sums(cpu_kernels.linear(x, matrix), x @ own.T)

    exact, x = CpuKernels(1, cpu_kernels.isa, exact=True), torch.randn(9, len(inputs))
    assert torch.equal(exact.linear(x, keep(exact, [rows], inputs).member(0)), exact.linear(x, exact.pack(own)))


@each_format
def test_a_row_has_the_same_bits_in_any_batch_and_a_nan_stays_in_it(cpu_kernels, format):
    rows, weight = random_rows(format, 70)
    matrix, x = keep(cpu_kernels, [rows]).member(0), torch.randn(205, INPUTS) * 10 ** torch.randn(205, 1)
    x[3, 40], x[4, 399], x[5] = torch.nan, torch.inf, 0
    whole, alone = cpu_kernels.linear(x, matrix), CpuKernels(1, cpu_kernels.isa)
    assert not whole[3:5].isfinite().any() and not whole[5].any()
    errors = (whole - x @ weight.T)[6:].norm(dim=1) / whole[6:].norm(dim=1)
    assert errors.max() < {"fp8": 1e-5, "int8": 1e-4}.get(format.kind, 1.5e-2)
    for size in (1, 2, 3, 4, 5, 7, 97):
        parts = torch.cat([alone.linear(part, matrix) for part in x[: 3 * size].split(size)])
        torch.testing.assert_close(parts, whole[: 3 * size], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "code"), [("mxfp4", 7), ("mxfp4", 15), ("nvfp4", 7), ("int4", 0), ("int4", 15), ("int8 by output", 255)]
)
def test_the_largest_sums_do_not_overflow(cpu_kernels, name, code):
    (rows, weight), x = random_rows(FORMATS[name], 16, code), torch.tensor([[127.0], [-127.0]]).repeat(1, INPUTS)
    assert_same_sums(cpu_kernels.linear(x, keep(cpu_kernels, [rows]).member(0)), x @ weight.T)


@pytest.mark.parametrize("name", ["int4", "fp8 by block"])
@pytest.mark.parametrize("inputs", [range(INPUTS), range(100, 300)], ids=str)
def test_a_stacks_members_have_orders_of_their_own(cpu_kernels, name, inputs):
    formats = [FORMATS[name]._replace(order=order) for order in (ORDER, (), ORDER[::-1])]
    members, weights = zip(*(random_rows(format, 20) for format in formats), strict=True)
    x = lossless_inputs(7 * 3, len(inputs), formats[0]).view(7, 3, -1)
    expected = torch.einsum("thi,hoi->tho", x, torch.stack(weights)[..., inputs]).flatten(1)
    assert_same_sums(cpu_kernels.linear_heads(x, keep(cpu_kernels, members, inputs)), expected)


def test_every_exponent_of_mxfp4(cpu_kernels):
    """The two least count as zero."""
    scales, values = torch.arange(255).byte()[:, None].repeat(1, 13), torch.full((255, INPUTS), 2).byte()
    matrix = keep(cpu_kernels, [QuantizedRows(FORMATS["mxfp4"], values, scales)]).member(0)
    assert widened(cpu_kernels, matrix)[:, 0].tolist() == [0, 0, *(2.0 ** (byte - 127) for byte in range(2, 255))]


def test_a_nan_among_fp8_values_reaches_its_output(cpu_kernels):
    rows, _ = random_rows(FORMATS["fp8 by block"], 20)
    rows.values[17, 200] = torch.nan
    out = cpu_kernels.linear(torch.ones(1, INPUTS), keep(cpu_kernels, [rows]).member(0))
    assert out.isnan().nonzero().tolist() == [[0, 17]]


def test_parts_that_do_not_fit_are_refused(cpu_kernels):
    rows, x = random_rows(FORMATS["int4, act-order"], 16)[0], torch.ones(1, INPUTS)
    matrix = keep(cpu_kernels, [rows]).member(0)
    header, order = matrix.header, matrix.order
    for other in None, header._replace(groups=1), header._replace(groups=3), header._replace(dtype="float16"):
        with pytest.raises(ValueError, match="not packed"):
            cpu_kernels.linear(x, matrix._replace(header=other))
    with pytest.raises(ValueError, match="not packed"):
        cpu_kernels.linear(x, matrix._replace(scale_index=order))
    with pytest.raises(ValueError, match="shapes do not agree"):
        cpu_kernels.linear(x, matrix._replace(order=order[1:]))
    with pytest.raises(ValueError, match="shapes do not agree"):
        cpu_kernels.fill_matrix(matrix, 0, rows._replace(zeros=None))
    for run in lambda own: cpu_kernels.linear(x, own), lambda own: widened(cpu_kernels, own):
        with pytest.raises(ValueError, match="out of range"):
            run(matrix._replace(order=order - 1))
