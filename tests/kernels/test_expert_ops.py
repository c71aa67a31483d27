import pytest
import torch

from headlong.kernels.cpu import CpuKernels
from headlong.kernels.data import ClampedSwiGLU, ExpertAdapters, ExpertMLPs, Router, Routes, whole_panels
from tests.kernels.steps import activations, assert_close, copy_to, ints, random_step

ROUTERS = {
    "softmax": (7, {"top_k": 3}),
    "normalized": (64, {"top_k": 6, "normalize": True}),
    "groups by their best": (15, {"top_k": 4, "scale": 16.0, "num_groups": 5, "kept_groups": 2}),
    "sigmoid": (
        24,
        {"top_k": 5, "sigmoid": True, "normalize": True, "num_groups": 4, "kept_groups": 2, "group_best": 2},
    ),
    "biased, capped and scaled": (
        11,
        {"top_k": 3, "normalize": True, "eps": 0.1, "soft_cap": 2.0}
        | {"logit_bias": torch.linspace(-1, 1, 11), "expert_scales": torch.linspace(2, 0.5, 11)},
    ),
}


def route(ops, x, weight, settings):
    """The last three rows are padding."""
    rows = random_step([(len(x) - 3,) * 3 + (0,)], ops.page_size)[1].rows
    bias = torch.linspace(-1, -0.8, len(weight), device=ops.device) if settings.get("sigmoid") else None
    router = copy_to(Router(ops.pack(weight), bias, **settings), ops.device)
    return ops.route(ops.router_logits(x, router.weight), router, copy_to(rows, ops.device))


def random_routes(rows, experts, top_k):
    return Routes(torch.rand(rows, experts).argsort()[:, :top_k].int().contiguous(), torch.rand(rows, top_k))


@pytest.mark.parametrize("name", ROUTERS)
@pytest.mark.parametrize("rows", [7, 20])
def test_route(kernels, reference, name, rows):
    (experts, settings), (ours, theirs) = ROUTERS[name], activations(kernels, rows, 40)
    ours[0] = theirs[0] = 0  # so all tie
    weight = torch.randn(experts, 40) / 4
    assert_close(route(kernels, ours, weight, settings), route(reference, theirs, weight, settings))


@pytest.mark.parametrize("name", ROUTERS)
def test_a_row_of_nan_gets_experts_that_exist(kernels, name):
    (experts, settings), (x, _) = ROUTERS[name], activations(kernels, 5, 40)
    x[0, 3] = torch.nan
    chosen, weights = route(kernels, x, torch.randn(experts, 40), settings)
    assert set(chosen[0].tolist()) <= set(range(experts))
    assert weights[0].isnan().all() and weights[1].isfinite().all()


@pytest.mark.parametrize(
    ("rows", "experts", "top_k", "hidden", "width"), [(1, 9, 3, 256, 128), (37, 5, 2, 70, 21), (300, 3, 2, 32, 144)]
)
@pytest.mark.parametrize(("has_shared", "activation", "gated"), [(False, "silu", True), (True, "relu2", False)])
def test_experts_mix_and_read_only_those_chosen(
    kernels, reference, rows, experts, top_k, hidden, width, has_shared, activation, gated
):
    stacks = (
        torch.randn(experts + 1, (1 + gated) * width, hidden) / hidden**0.5,
        torch.randn(experts + 1, hidden, width) / width**0.5,
    )
    for stack in stacks:
        stack[-1] = torch.nan
    routes, results = random_routes(rows + 1, experts, top_k), []
    routes.expert[-1] = -1
    inputs = activations(kernels, rows + 1, hidden), activations(kernels, rows + 1, hidden)
    for ops, x, shared in zip((kernels, reference), *inputs, strict=True):
        own = copy_to(routes, ops.device)
        outputs = ops.run_experts(x, own, ExpertMLPs(*map(ops.pack, stacks), activation))
        results.append(ops.mix_experts(outputs, own, shared if has_shared else None)[:-1])
    assert_close(*results, kernels.dtype)


@pytest.mark.parametrize("clamped", [None, ClampedSwiGLU(1.7, 0.8)])
def test_experts_with_biases_and_a_clamp(kernels, reference, clamped):
    stacks, biases = (torch.randn(5, 42, 70) / 8, torch.randn(5, 70, 21) / 5), (torch.randn(5, 42), torch.randn(5, 70))
    routes, inputs = random_routes(9, 5, 2), activations(kernels, 9, 70)
    inputs[0][4, 0] = inputs[1][4, 0] = torch.nan  # which a clamp must not hide
    actual, expected = (
        ops.run_experts(x, *copy_to((routes, ExpertMLPs(*map(ops.pack, stacks), "silu", clamped, *biases)), ops.device))
        for ops, x in zip((kernels, reference), inputs, strict=True)
    )
    assert actual[4].isnan().all()
    assert_close(actual.nan_to_num(), expected.nan_to_num(), kernels.dtype)


def random_expert_adapters(ops, shapes, slots):
    """For the second of two layers of three experts. Slot 1 is empty, and slot 2 leaves the first stack alone."""
    generator, stacks, table = torch.Generator().manual_seed(0), [{}, {}, {}], torch.zeros(3, 4, 3, dtype=torch.int32)
    for slot, stack, rank in (0, 0, 32), (0, 1, 16), (2, 1, 48):
        outputs, inputs = shapes[stack]
        weights = torch.randn(3 * rank * (inputs + whole_panels(outputs)), generator=generator) / 8
        stacks[slot][2 + stack] = own = weights.to(ops.device, ops.dtype)
        table[slot, 2 + stack] = torch.cat([torch.tensor([own.data_ptr()]).view(torch.int32), ints([rank])])
    return ExpertAdapters(table.flatten(1).to(ops.device), stacks, slots.to(ops.device), 48, 2)


@pytest.mark.parametrize(("rows", "hidden", "width", "gated"), [(2, 272, 144, True), (40, 70, 21, False)])
def test_experts_with_adapters(kernels, reference, rows, hidden, width, gated):
    shapes = ((1 + gated) * width, hidden), (hidden, width)
    stacks, routes = [torch.randn(3, *shape) / shape[1] ** 0.5 for shape in shapes], random_routes(rows, 3, 2)
    slots, inputs = ints([0, 2, -1, 0, 0] * 8)[:rows], activations(kernels, rows, hidden)

    def run(ops, x, adapted):
        adapters = random_expert_adapters(ops, shapes, slots) if adapted else None
        return ops.run_experts(x, copy_to(routes, ops.device), ExpertMLPs(*map(ops.pack, stacks)), adapters).cpu()

    actual, plain = run(kernels, inputs[0], True), run(kernels, inputs[0], False)
    assert_close(actual / 8, run(reference, inputs[1], True) / 8, kernels.dtype)  # to the size of the inputs
    assert torch.equal((actual != plain).any(1), slots >= 0)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_rows_experts_give_the_same_bits_in_any_batch(cpu_kernels, quantization):
    mlps = ExpertMLPs(*(cpu_kernels.pack(torch.randn(3, *shape), quantization) for shape in ((42, 70), (70, 21))))
    x, routes, alone = torch.randn(205, 70), random_routes(205, 3, 2), CpuKernels(1, cpu_kernels.isa)
    whole = cpu_kernels.run_experts(x, routes, mlps)
    for size in (1, 7, 97):
        parts = [
            alone.run_experts(x[rows], Routes(*(each[rows] for each in routes)), mlps)
            for rows in torch.arange(205).split(size)
        ]
        assert torch.equal(torch.cat(parts), whole)
    routes.expert[0, 0] = 3
    with pytest.raises(ValueError, match="no such expert"):
        cpu_kernels.run_experts(x, routes, mlps)
