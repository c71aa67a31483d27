import pytest
import torch

from headlong.kernels.cpu import CpuKernels
from tests.kernels.steps import activations, assert_close, copy_to, random_adapters

# For each adapter and target: (rank, whether it is scaled).
TABLES = [
    [(16, 0), (16, 0), (0, 0), (48, 1)],
    [(0, 0), (48, 1), (16, 1), (0, 0)],
    [(16, 1), (0, 0), (48, 0), (16, 0)],
]


@pytest.mark.parametrize(
    ("depth", "first", "widths"), [(70, 1, (40, 7, 21)), (1100, 0, (300,)), (32, 0, (16, 530, 256, 1))]
)
def test_adapt(kernels, reference, depth, first, widths):
    owners = torch.tensor([1] * 19 + [0] * 3 + [2] + [-1] * 4)[torch.randperm(27)]
    all_widths = (*[9] * first, *widths, 9, 9, 9)[:4]
    adapters = random_adapters(TABLES, depth, all_widths, owners, kernels.dtype)
    (x, their_x), (out, their_out) = activations(kernels, 27, depth), activations(kernels, 27, sum(widths))
    before = their_out.clone()
    kernels.adapt(x, out, copy_to(adapters, kernels.device), first, widths)
    reference.adapt(their_x, their_out, adapters, first, widths)
    assert_close(out, their_out, kernels.dtype)
    assert torch.equal(out.cpu()[owners < 0], before[owners < 0])
    assert not torch.equal(their_out, before)


def test_each_target_may_have_a_head_of_its_own(kernels, reference):
    adapters = random_adapters(TABLES, 24, (40,) * 4, torch.tensor([0, 2, -1, 1, 2]), kernels.dtype)
    outs = activations(kernels, 5, 120)
    for ops, x, out in zip((kernels, reference), activations(kernels, 5, 96), outs, strict=True):
        ops.adapt(x.unflatten(1, (3, 32))[..., :24], out, copy_to(adapters, ops.device), 1, (40,) * 3)
    assert_close(*outs, kernels.dtype)


def test_one_rows_nan_stays_out_of_its_tile(kernels):
    adapters = random_adapters(TABLES, 20, (20,) * 4, torch.zeros(3), kernels.dtype)
    x, out = activations(kernels, 3, 20)[0], activations(kernels, 3, 20)[0]
    x[1, 4] = torch.nan
    kernels.adapt(x, out, copy_to(adapters, kernels.device), 0, (20,))
    assert out.isnan().any(1).tolist() == [False, True, False]


def test_a_rows_change_has_the_same_bits_in_any_tile(cpu_kernels):
    widths, owners = (40, 7, 21, 100), torch.ones(16)
    adapters, x, out = random_adapters(TABLES, 70, widths, owners), torch.randn(16, 70), torch.randn(16, sum(widths))
    whole, alone = out.clone(), CpuKernels(1, cpu_kernels.isa)
    cpu_kernels.adapt(x, whole, adapters, 0, widths)
    for size in (1, 2, 3, 5, 7, 13):
        parts = out.clone()
        for rows in torch.randperm(16).split(size):
            adapters.tile_rows[0] = -1
            adapters.tile_rows[0, : len(rows)] = rows
            alone.adapt(x, parts, adapters, 0, widths)
        assert torch.equal(parts, whole)
