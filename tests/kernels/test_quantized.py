"""Quantized weights on a CPU. The gguf library says what a stored group means, and how llama.cpp would round."""

from types import SimpleNamespace

import gguf
import pytest
import torch

from headlong.kernels.cpu import CpuKernels
from headlong.kernels.cpu.weights import GGUF_KINDS
from headlong.kernels.weights import Matrix, QuantFormat, QuantizedRows
from headlong.layers.weights import WeightPart, Weights
from headlong.loader.filling import fill

FORMS = pytest.mark.parametrize("form", GGUF_KINDS)
SCALES = {"Q2_K": slice(-4, None), "Q3_K": slice(-2, None), "Q6_K": slice(-2, None)}  # where a group has float16s
SCALES |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], slice(4))


def random_rows(form, outputs, inputs, byte=None):
    """Any bytes but the scales', and the weights that they stand for."""
    kind = gguf.GGMLQuantizationType[form]
    depth, size = gguf.GGML_QUANT_SIZES[kind]
    groups = torch.randint(256, (outputs, inputs // depth, size), dtype=torch.uint8)
    if byte is not None:
        groups.fill_(byte)
    scales = groups[..., SCALES.get(form, slice(2))]
    scales.copy_((torch.randn(*scales.shape[:2], scales.shape[2] // 2) / 100).half().view(torch.uint8))
    return groups.flatten(1), torch.from_numpy(gguf.dequantize(groups.flatten(1).numpy(), kind))


def keep(kernels, form, rows, inputs):
    matrix = kernels.allocate_matrix(len(rows), inputs, QuantFormat(form))
    matrix.data.fill_(0x55)  # as if it were filled before
    for start in range(0, len(rows), 32):
        kernels.fill_matrix(matrix, start, QuantizedRows(QuantFormat(form), rows[start : start + 32]), inputs.start)
    return matrix


def widened(kernels, matrix):
    return kernels.embed(torch.arange(matrix.out_features).int(), matrix)


def exact_inputs(rows, width):
    """Integers that rounding leaves alone, as every block has one of the largest size."""
    x = torch.randint(-127, 128, (rows, width)).float()
    x[:, ::3], x[:, -1] = 127, -127
    return x


def assert_same_sums(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max())


@FORMS
@pytest.mark.parametrize("inputs", [range(512), range(256, 768), range(45, 290), range(300, 301)], ids=str)
def test_groups_keep_their_values_however_they_are_cut(cpu_kernels, form, inputs):
    rows, weight = random_rows(form, 83, 768)
    matrix, own, x = keep(cpu_kernels, form, rows, inputs), weight[:, inputs], exact_inputs(9, len(inputs))
    assert torch.equal(widened(cpu_kernels, matrix), own)
    assert_same_sums(cpu_kernels.linear(x, matrix), x @ own.T)


@FORMS
def test_groups_take_about_the_room_that_they_do_in_the_file(form):
    rows, _ = random_rows(form, 32, 512)
    most = 1.04 if form == "Q3_K" else 1.03  # its 16 multiples of 6 bits take a byte each
    assert keep(CpuKernels(1), form, rows, range(512)).data.nbytes <= most * rows.nbytes


@FORMS
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_sums_do_not_overflow(cpu_kernels, form, byte):
    (rows, weight), x = random_rows(form, 16, 256, byte), torch.tensor([[127.0], [-127.0]]).repeat(1, 256)
    assert_same_sums(cpu_kernels.linear(x, keep(cpu_kernels, form, rows, range(256))), x @ weight.T)


@FORMS
def test_rows_are_rounded_by_themselves_and_a_nan_stays_in_its_row(cpu_kernels, form):
    rows, weight = random_rows(form, 70, 512)
    matrix, x = keep(cpu_kernels, form, rows, range(512)), torch.randn(205, 512) * 10 ** torch.randn(205, 1)
    x[3, 40], x[4, 500], x[5] = torch.nan, torch.inf, 0
    whole, alone = cpu_kernels.linear(x, matrix), CpuKernels(1, cpu_kernels.isa)
    assert not whole[3:5].isfinite().any() and not whole[5].any()
    errors = (whole - x @ weight.T)[6:].norm(dim=1) / whole[6:].norm(dim=1)
    assert errors.max() < (1e-4 if form == "Q8_0" else 1.5e-2)
    for size in (1, 2, 3, 4, 5, 7, 97):
        parts = torch.cat([alone.linear(part, matrix) for part in x.split(size)])
        torch.testing.assert_close(parts, whole, rtol=0, atol=0, equal_nan=True)


def test_int4_rounds_more_closely_than_q4_0(cpu_kernels):
    weight, kind = torch.randn(83, 320), gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert (widened(cpu_kernels, cpu_kernels.pack(weight, "int4")) - weight).norm() < 0.98 * (theirs - weight).norm()


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_odd_shapes_zeros_and_nan_are_quantized(cpu_kernels, quantization):
    weight = torch.randn(21, 45)
    weight[2], weight[7, 40] = 0, torch.nan
    matrix, x = cpu_kernels.pack(weight, quantization), exact_inputs(3, 45)
    stored = widened(cpu_kernels, matrix)
    assert not stored[2].any() and stored.isnan().nonzero().tolist() == [[7, k] for k in range(32, 45)]
    assert (stored - weight).nan_to_num().abs().max() < (0.02 if quantization == "int8" else 0.5)
    torch.testing.assert_close(cpu_kernels.linear(x, matrix), x @ stored.T, rtol=0, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize(("width", "forms"), [(32, ["Q4_K", "Q6_K", None]), (20, [None])], ids=["runs", "widened"])
def test_projections_of_several_forms_make_one_product(cpu_kernels, caplog, width, forms):
    stored = {"q": "Q4_K", "k": "Q4_K", "v": "Q6_K", "u": None}
    tensors = {name: random_rows(form or "Q8_0", width, 256) for name, form in stored.items()}
    source = SimpleNamespace(
        dtype_of=lambda name, shape: torch.float32,
        read=lambda name, shape, index: tensors[name][1][index],
        format_of=lambda name, **_: stored[name] and QuantFormat(stored[name]),
        read_quantized=lambda name, outputs: QuantizedRows(QuantFormat(stored[name]), tensors[name][0][outputs]),
        has=bool,
        cache_scales={},
    )
    weights = Weights(source, cpu_kernels)
    matrix = weights.matrix(*(WeightPart(name, (width, 256)) for name in stored))
    fill(weights.parameters, source)
    assert [piece.kind for _, piece in matrix.pieces] == forms and ("is dequantized" in caplog.text) == (width == 20)
    x, bias = exact_inputs(5, 256), 1000 * torch.randn(4 * width)
    expected = x @ torch.cat([weight for _, weight in tensors.values()]).T + bias
    assert_same_sums(cpu_kernels.linear(x, matrix, bias), expected)


def test_groups_that_do_not_fit_are_refused(cpu_kernels):
    rows, _ = random_rows("Q4_K", 16, 512)
    matrix, x = keep(cpu_kernels, "Q4_K", rows, range(512)), torch.ones(1, 512)
    with pytest.raises(ValueError, match="shapes do not agree"):
        cpu_kernels.fill_matrix(matrix, 0, QuantizedRows(QuantFormat("Q4_K"), rows[:, :-1]))
    for change in {"kind": "Q6_K"}, {"skip": 1}, {"skip": -1}, {"out_features": 17}, {"data": matrix.data.float()}:
        with pytest.raises(ValueError, match="not packed"):
            cpu_kernels.linear(x, matrix._replace(**change))
    with pytest.raises(ValueError, match="no such quantized form"):
        cpu_kernels.linear(x, Matrix(matrix.data, 16, 512, "IQ2_XS"))


def test_a_stack_whose_matrices_are_not_aligned_is_refused(cpu_kernels):
    stack = cpu_kernels.allocate_matrix(16, range(32), QuantFormat("Q4_0"), stack=(2,))
    shape, (size, *strides) = stack.data.shape, stack.data.stride()
    spaced = torch.zeros(2 * size + 1, dtype=torch.uint8).as_strided(shape, (size + 1, *strides))
    with pytest.raises(ValueError, match="not packed"):
        cpu_kernels.linear_heads(torch.ones(1, 2, 32), stack._replace(data=spaced))
