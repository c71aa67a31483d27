"""A quantized checkpoint's matrices on a GPU, which keeps them as they are stored."""

import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from headlong.kernels.cpu.weights import GGUF_KINDS
from headlong.kernels.data import ExpertMLPs, Routes
from headlong.kernels.weights import QuantFormat, QuantizedRows
from headlong.layers.weights import WeightPart, Weights
from headlong.loader.checkpoint import open_checkpoint
from headlong.loader.config import read_config
from headlong.loader.filling import fill
from tests.kernels import test_cpu_stored_weights, test_quantized
from tests.kernels.conftest import ON_GPU
from tests.kernels.steps import copy_to
from tests.kernels.test_cuda_products import DEVICE, DTYPE, ROUNDING, eighths, error, keep, triton_kernels
from tests.models.quantized_files import METHODS, SIZES, save_quantized
from tests.tiny import save_llama

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux alone")
MLP = "model.layers.0.mlp."
# The interpreter's time goes by the number of programs, so it gets few outputs. They still end in a partial tile.
OUTPUTS = 37 if ON_GPU else 5
JOINED = [
    WeightPart(f"{MLP}{name}_proj.weight", (176, 96), range(85 if ON_GPU else 117, 133)) for name in ("gate", "up")
]
CUT = [WeightPart(f"{MLP}down_proj.weight", (96, 176), None, range(88, 176))]
KINDS = ["mxfp4", "nvfp4", *GGUF_KINDS]


def random_rows(kind, outputs, inputs=400):
    """With the weights that they stand for: by the gguf library, or by `QuantFormat`'s definition."""
    if kind in GGUF_KINDS:
        data, weight = test_quantized.random_rows(kind, outputs, -(-inputs // 256) * 256)
        return QuantizedRows(QuantFormat(kind), data), weight
    rows, weight = test_cpu_stored_weights.random_rows(test_cpu_stored_weights.FORMATS[kind], outputs)
    return (rows._replace(factors=rows.factors / 64), weight / 64) if kind == "nvfp4" else (rows, weight)


def stored(kernels, rows, inputs):
    matrix = kernels.allocate_matrix(len(rows.values), inputs, rows.format)
    kernels.fill_matrix(matrix, 0, rows, inputs.start)
    return matrix


@pytest.fixture
def ordered_sums(monkeypatch):
    """A tensor core adds 16 inputs at a time to its sums. The interpreter would leave a whole tile's order to BLAS."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(_, left, right, sums, *options):
        total = sums.data
        for k in range(0, len(right.data), 16):
            products = left.data[:, k : k + 16].astype(np.float64) @ right.data[k : k + 16].astype(np.float64)
            total = (total + products).astype(np.float32)
        return TensorHandle(total, sums.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inputs", [range(384), range(96, 384), range(45, 290)], ids=str)
def test_triton_keeps_each_value_however_it_is_cut(kind, inputs):
    from headlong.kernels.cuda import CudaKernels

    (rows, weight), kernels = random_rows(kind, 21), CudaKernels(torch.float32, DEVICE)
    outputs = torch.arange(21) if ON_GPU else torch.tensor([15, 16, 20])  # `keep` fills them in two calls
    actual = kernels.embed(outputs.int().to(DEVICE), keep(kernels, rows.format, rows, inputs))
    assert torch.equal(actual.cpu(), weight[outputs][:, inputs])


@pytest.mark.parametrize("kind", KINDS)
def test_triton_products_with_any_number_of_rows(kind):
    kernels, inputs = triton_kernels(), range(32, 384)
    (rows, weight), bias = random_rows(kind, OUTPUTS), torch.randn(OUTPUTS).to(DTYPE)
    matrix = stored(kernels, rows, inputs)
    for x in eighths(1, len(inputs)), eighths(5, len(inputs)), eighths(70, len(inputs)):
        actual = kernels.linear(x.to(DEVICE, DTYPE), matrix, bias.to(DEVICE))
        assert error(actual, x.double() @ weight[:, inputs].double().T + bias) < ROUNDING


@pytest.mark.parametrize("kind", KINDS)
def test_triton_weights_take_about_the_room_that_they_do_in_the_file(kind):
    matrix = triton_kernels().allocate_matrix(16, range(4096), QuantFormat(kind))
    bits = {"mxfp4": 4.25, "nvfp4": 4.5}.get(kind) or random_rows(kind, 1, 256)[0].values.nbytes / 32
    assert bits <= 8 * matrix.nbytes / (16 * 4096) < 1.04 * bits  # scales of six bits take a byte each


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "Q4_K", "Q6_K"])
def test_triton_a_row_has_the_same_bits_in_any_batch(kind, ordered_sums):
    kernels, (rows, _) = triton_kernels(batch_invariant=True), random_rows(kind, 37 if ON_GPU else 13)
    matrix, x = stored(kernels, rows, range(384)), torch.randn(300 if ON_GPU else 70, 384).to(DEVICE, DTYPE) / 8
    whole = kernels.linear(x, matrix)
    assert all(torch.equal(kernels.linear(x[:count], matrix), whole[:count]) for count in (1, 20, 40))


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "Q4_K", "Q5_0"])
def test_triton_experts(kind, ordered_sums):
    kernels, stacks, wide = triton_kernels(), [], []
    for outputs, inputs in (192, range(160)), (160 if ON_GPU else 40, range(96)):
        members = [random_rows(kind, outputs) for _ in range(3)]
        stacks.append(kernels.allocate_matrix(outputs, inputs, members[0][0].format, (3,)))
        for index, (rows, _) in enumerate(members):
            kernels.fill_matrix(stacks[-1].member(index), 0, rows)
        wide.append(kernels.pack(torch.stack([weight[:, inputs] for _, weight in members])))
    x, chosen = torch.randn(100, 160).to(DTYPE) / 64, torch.rand(100, 3).argsort()[:, :2].int().contiguous()
    x, routes = copy_to((x, Routes(chosen, torch.rand(100, 2))), DEVICE)
    whole, expected = (kernels.run_experts(x, routes, ExpertMLPs(*each)) for each in (stacks, wide))
    assert error(whole, expected.cpu().double()) < ROUNDING
    for count in 1, 7, 20:
        own = Routes(routes.expert[:count], routes.weight[:count])
        assert torch.equal(kernels.run_experts(x[:count], own, ExpertMLPs(*stacks)), whole[:count])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("plain"), **SIZES)


@pytest.mark.parametrize(
    "method",
    ["fp8 by tensor, static", "fp8 by block", "compressed int8", "awq in groups of 48", "gptq int4, zeros, act-order"],
)
@pytest.mark.parametrize("parts", [JOINED, CUT], ids=["joined", "cut"])
def test_triton_multiplies_by_the_stored_weights(plain, tmp_path, method, parts):
    quantized, dequantized = save_quantized(plain, tmp_path, *METHODS[method])
    kernels, source = triton_kernels(), open_checkpoint(quantized, *read_config(quantized), DTYPE)
    matrix = (weights := Weights(source, kernels)).matrix(*parts)
    fill(weights.parameters, source)
    is_scattered = "act-order" in method and parts is CUT
    assert (matrix.kind is not None) == (kernels.accepts(source.format) and not is_scattered)

    products = safetensors.torch.load_file(dequantized / "model.safetensors")
    weight = torch.cat([products[part.name][part.spans[0], :][:, part.spans[1]] for part in parts]).double()
    for x in eighths(1, matrix.in_features), eighths(5, matrix.in_features):
        assert error(kernels.linear(x.to(DEVICE, DTYPE), matrix), x.double() @ weight.T) < ROUNDING
