"""Products on a GPU: every tiling and quantized weight against float64, and batch invariance."""

import sys

import pytest
import torch

from headlong.kernels.data import ExpertMLPs, Routes
from headlong.kernels.weights import QuantFormat, QuantizedRows
from tests.kernels.conftest import ON_GPU
from tests.kernels.steps import DECODING, TREES, assert_close, copy_to, random_layers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux alone")
FP8, DEVICE = torch.float8_e4m3fn, "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU else torch.float16
ROUNDING = 2 * torch.finfo(DTYPE).eps
FORMATS = [
    QuantFormat("fp8", 0),
    QuantFormat("fp8", 128),
    QuantFormat("int8", 128),
    QuantFormat("int4", 32),
    QuantFormat("int4", 4096),
]


def triton_kernels(**options):
    from headlong.kernels.cuda import CudaKernels

    torch.manual_seed(0)
    return CudaKernels(DTYPE, DEVICE, **options)


def error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


def random_rounded(format, outputs, depth):
    """With the weights that it stands for, in float64."""
    group = format.group or depth
    scales = torch.rand(outputs, -(-depth // group)) / 64
    if format.kind == "fp8":
        rows = QuantizedRows(format, (8 * torch.randn(outputs, depth)).to(FP8), scales, None)
    else:
        values, zeros = (
            torch.randint(2 ** int(format.kind[3]), shape).byte() for shape in ((outputs, depth), scales.shape)
        )
        rows = QuantizedRows(format, values, scales, zeros)
    own = torch.arange(depth) // group
    weight = (rows.values.double() - (0 if rows.zeros is None else rows.zeros[:, own])) * scales[:, own]
    return rows, weight[:, torch.tensor(format.order).argsort()] if format.order else weight


def keep(kernels, format, rows, inputs):
    matrix = kernels.allocate_matrix(len(rows.values), inputs, format)
    for own in slice(0, 16), slice(16, None):
        piece = QuantizedRows(format, *(x if x is None else x[own] for x in rows[1:]))
        kernels.fill_matrix(matrix, own.start, piece, inputs.start)
    return matrix


def eighths(rows, width):
    """Which FP8 holds exactly, as each row's largest is 7 / 8."""
    x = torch.randint(-7, 8, (rows, width)) / 8
    x[:, 0] = 7 / 8
    return x


@pytest.mark.parametrize("rows", [1, 2, 17, 70, 130, 300])
@pytest.mark.parametrize(("outputs", "depth"), [(83, 70), (144, 528)], ids=["odd", "aligned"])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_triton_floats(rows, outputs, depth, batch_invariant):
    kernels = triton_kernels(batch_invariant=batch_invariant)
    x, weight, bias = (torch.randn(shape).to(DTYPE) for shape in ((rows, depth), (outputs, depth), (outputs,)))
    actual = kernels.linear(x.to(DEVICE), kernels.pack(weight), bias.to(DEVICE))
    assert error(actual, x.double() @ weight.double().T + bias) < ROUNDING


@pytest.mark.parametrize(
    "format", [*FORMATS, QuantFormat("int4", 32, tuple(i * 7 % 320 for i in range(320)))], ids=lambda s: str(s[:2])
)
@pytest.mark.parametrize("rows", [1, 5, 300])
def test_triton_quantized_weights_keep_their_values(format, rows):
    kernels = triton_kernels()
    (stored, weight), x, bias = random_rounded(format, 80, 320), eighths(rows, 320), torch.randn(80).to(DTYPE)
    actual = kernels.linear(x.to(DEVICE, DTYPE), keep(kernels, format, stored, range(320)), bias.to(DEVICE))
    assert error(actual, x.double() @ weight.T + bias) < ROUNDING


@pytest.mark.parametrize("format", FORMATS[1:4], ids=lambda s: str(s[:2]))
@pytest.mark.parametrize("rows", [3, 40])
def test_triton_narrow_products_are_split_along_their_inputs(format, rows):
    kernels, depth = triton_kernels(), 1600
    (stored, weight), x, bias = random_rounded(format, 70, depth), eighths(rows, depth), torch.randn(70).to(DTYPE)
    actual = kernels.linear(x.to(DEVICE, DTYPE), keep(kernels, format, stored, range(depth)), bias.to(DEVICE))
    assert error(actual, x.double() @ weight.T + bias) < ROUNDING


@pytest.mark.parametrize("format", FORMATS, ids=lambda s: str(s[:2]))
@pytest.mark.parametrize("inputs", [range(96, 320), range(45, 290)], ids=str)
def test_triton_quantized_weights_can_be_cut_anywhere(format, inputs):
    kernels = triton_kernels()
    stored, weight = random_rounded(format, 21, 320)
    matrix, x = keep(kernels, format, stored, inputs), eighths(3, len(inputs))
    assert error(kernels.embed(torch.arange(21, device=DEVICE).int(), matrix), weight[:, inputs]) < ROUNDING
    for some in x, x[:1]:
        assert error(kernels.linear(some.to(DEVICE, DTYPE), matrix), some.double() @ weight[:, inputs].T) < ROUNDING


@pytest.mark.parametrize(
    ("quantization", "least", "most"), [("fp8", 0.02, 0.045), ("int8", 0.004, 0.008), ("int4", 0.07, 0.1)]
)
def test_triton_quantizes_as_closely_as_its_bits_allow(quantization, least, most):
    kernels = triton_kernels()
    x, weight = eighths(9, 200).to(DTYPE), torch.randn(48, 200).to(DTYPE)
    x[4, 3], x[5], weight[7] = torch.nan, 0, 0
    actual = kernels.linear(x.to(DEVICE), kernels.pack(weight, quantization))
    assert not actual[5].any() and not actual[:4, 7].any() and (actual[4].isnan().all() or not ON_GPU)
    assert least < error(actual[:4], x[:4].double() @ weight.double().T) < most


@pytest.mark.parametrize("quantization", ["fp8", "int8", "int4"])
def test_triton_quantized_experts(quantization):
    kernels = triton_kernels()
    stacks = [kernels.pack(torch.randn(3, *shape) / 8, quantization) for shape in ((96, 160), (160, 48))]
    widened = [
        kernels.pack(
            torch.stack(
                [kernels.embed(torch.arange(s.out_features, device=DEVICE).int(), s.member(i)) for i in range(3)]
            )
        )
        for s in stacks
    ]
    x, routes = copy_to(
        (torch.randn(7, 160).to(DTYPE), Routes(torch.rand(7, 3).argsort()[:, :2].int().contiguous(), torch.rand(7, 2))),
        DEVICE,
    )
    actual, expected = (kernels.run_experts(x, routes, ExpertMLPs(*each)) for each in (stacks, widened))
    assert_close(actual, expected.cpu(), DTYPE)


@pytest.mark.parametrize("entries", [DECODING, TREES], ids=["decoding", "trees"])
@pytest.mark.parametrize("window", [0, 3, 70])
def test_triton_attention_that_keeps_its_bits_agrees_with_the_reference(entries, window):
    from headlong.kernels.reference import ReferenceKernels

    kernels = triton_kernels(batch_invariant=True)
    batch, ours, theirs = random_layers(kernels, entries, (1, 20, 20), DTYPE, window=window)
    queries, bias = torch.randn(len(batch.rows.cell), 2, 20).to(DTYPE), torch.randn(2, 41)
    sinks = torch.tensor([1.5, -0.5])
    extra = {"bias": bias.to(DEVICE), "sinks": sinks.to(DEVICE)}
    actual = kernels.attention(queries.to(DEVICE), ours, copy_to(batch, DEVICE), 0.4, **extra)
    expected = ReferenceKernels(64, DTYPE).attention(queries, theirs, batch, 0.4, bias=bias, sinks=sinks)
    assert_close(actual[:-3], expected[:-3], DTYPE)
