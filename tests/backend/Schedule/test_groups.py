"""Experts, whose rows a launch of ours sorts by expert."""

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch._tools.workloads import WORKLOADS
from support.phases import run_in
from support.products import assert_within_bound
from support.targets import DEVICES, GPU, assert_same_bits, needs_gpu, place, with_settings

pytestmark = pytest.mark.sampled
EXPERTS, ROWS, DEPTH = 7, 72, 512
GROUPED = ["group", "multiply"], ["group", "stage", "multiply"]
TARGETS = [
    "cpu",
    GPU,
    *with_settings(":processors=1", "sm_90", "gfx942", "gfx1030"),
    *with_settings(":splits=1", "sm_90", "sm_80", "gfx950", "gfx1201"),
]
ROUTINGS = {
    "even": lambda *shape: torch.randint(-1, EXPERTS - 1, shape),
    "one expert": lambda *shape: torch.full(shape, 3, dtype=torch.int32),
    "skewed": lambda *shape: (torch.rand(shape) ** 8 * EXPERTS).long(),
}


def experts_of(name, rows=ROWS, dtype=torch.bfloat16):
    make, decode = WORKLOADS[name]
    return make(
        EXPERTS * rows, DEPTH, "cpu"
    ), lambda p: decode(*p).view(EXPERTS, rows, -1).to(dtype)


def tokens_for(target):
    """A whole GPU sorts only where many rows share an expert."""
    return 1500 if target == "cuda" else 75


def routed(x, weights, ids):
    rows = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)
    return torch.bmm(rows[:, None], weights[ids.flatten()].mT).view(*ids.shape, -1)


def exactly(x, weights, ids):
    every = torch.einsum("tk,enk->ten", x.double(), weights.double())
    return every[torch.arange(len(x))[:, None], ids]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_any_format_and_any_routing(name, routing, target):
    (parts, decode), tokens = experts_of(name), tokens_for(target)
    x, ids = torch.randn(tokens, DEPTH).bfloat16(), ROUTINGS[routing](tokens, 2)
    actual = run_in(GROUPED, lambda x, p, i: routed(x, decode(p), i), x, parts, ids, target=target)
    assert_within_bound(actual, exactly(x, decode(parts), ids))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("interleaves", [False, True])
def test_the_bias_and_the_gate_are_the_epilogue(interleaves, target):
    (parts, decode), tokens = experts_of("int4", 64), tokens_for(target)

    def function(x, parts, bias, ids):
        both = routed(x, decode(parts), ids) + bias[ids]
        gate, up = (both[..., ::2], both[..., 1::2]) if interleaves else both.chunk(2, -1)
        return gate.clamp(max=0.1) * (up + 1)

    # With one activation in each row, a product is exact.
    x = F.one_hot(torch.randint(DEPTH, (tokens,)), DEPTH).bfloat16()
    args = x, parts, torch.randn(EXPERTS, 64).bfloat16(), ROUTINGS["even"](tokens, 2)
    assert_same_bits(run_in(GROUPED, function, *args, target=target), function(*args))


@pytest.mark.parametrize("target", ["cpu", "sm_90:processors=1", "gfx942:processors=1", GPU])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_direct_op_and_its_transpose(dtype, target):
    parts = torch.ops.fly.quantize(torch.randn(EXPERTS, 128, 256), "mxfp4")
    weights, tokens = torch.ops.fly.dequantize(parts, "mxfp4", dtype), tokens_for(target)
    x, ids = torch.randn(tokens, 256).to(dtype), ROUTINGS["skewed"](tokens, 2)

    def forward(x, ids, *parts):
        return torch.ops.fly.moe_linear(x, parts, "mxfp4", ids)

    def backward(x, ids, *parts):
        return torch.ops.fly._transposed_linear(x, parts, "mxfp4", ids, None)

    actual = run_in(GROUPED, forward, x, ids, *parts, target=target)
    assert_within_bound(actual, exactly(x, weights, ids))
    x = x[:, :128].contiguous()
    actual = run_in(GROUPED, backward, x, ids, *parts, target=target)
    assert_within_bound(actual, exactly(x, weights.mT, ids))


@pytest.mark.parametrize("target", ["cpu", "sm_90:processors=1", "gfx942:processors=1", GPU])
def test_torchs_grouped_product_over_a_decode(target):
    (parts, decode), tokens = experts_of("nf4"), 2 * tokens_for(target)
    x, ids = torch.randn(tokens, DEPTH).bfloat16(), ROUTINGS["skewed"](tokens).sort().values
    ends = ids.bincount(minlength=EXPERTS).cumsum(0).int()

    def function(x, parts, ends):
        return torch._grouped_mm(x, decode(parts).mT, ends)

    phases = tuple(["whole", *each] for each in GROUPED)
    actual = run_in(phases, function, x, parts, ends, target=target)
    assert_within_bound(actual, exactly(x, decode(parts), ids[:, None])[:, 0])


def test_torchs_grouped_product_of_dense_weights_stays_torchs():
    args = torch.ones(64, 32).bfloat16(), torch.ones(2, 16, 32).bfloat16().mT
    report = fly_torch.explain(torch._grouped_mm, *args, torch.tensor([9, 64]).int())
    assert not report.kernels


def test_a_few_rows_of_many_experts_are_not_sorted():
    parts, decode = experts_of("int4")
    x, ids = torch.randn(1, DEPTH).bfloat16(), torch.tensor([[5, 0]])
    actual = run_in(
        ["whole"], lambda x, p, i: routed(x, decode(p), i), x, parts, ids, target="sm_90"
    )
    assert_within_bound(actual, exactly(x, decode(parts), ids))


@pytest.mark.parametrize("target", ["cpu", "sm_90:processors=1", "gfx942:splits=1"])
@pytest.mark.parametrize("wrong", [EXPERTS, -EXPERTS - 1])
def test_an_id_out_of_range_is_a_fault(wrong, target):
    parts, decode = experts_of("int4")
    x, ids = torch.randn(75, DEPTH).bfloat16(), ROUTINGS["even"](75, 2)
    ids[40, 1] = wrong
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|trapped"):
        run_in(GROUPED, lambda x, p, i: routed(x, decode(p), i), x, parts, ids, target=target)


@pytest.mark.parametrize("device", DEVICES)
def test_a_rows_result_does_not_depend_on_where_it_is_sorted(device):
    parts = place(torch.ops.fly.quantize(torch.randn(EXPERTS, 64, 256), "int4"), device)
    x, ids = place((torch.randn(3000, 256).bfloat16(), ROUTINGS["skewed"](3000)), device)
    order = torch.randperm(3000, device=device)
    results = [
        torch.ops.fly.moe_linear(x[it], parts, "int4", ids[it])
        for it in (order, order.sort().values)
    ]
    assert_same_bits(results[0], results[1][order])


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3", "x86-64-v4"])
def test_a_cpu_fuses_the_terms_of_every_column_or_of_none(target):
    parts = torch.ops.fly.quantize(torch.randn(EXPERTS, 64, 256), "int4")
    layer = lambda x, ids, *parts: torch.ops.fly.moe_linear(x, list(parts), "int4", ids)  # noqa: E731
    args = torch.randn(3000, 256).bfloat16(), ROUTINGS["skewed"](3000), *parts
    asm = fly_torch.explain(layer, *args, target=target).kernels[-1].asm
    if target == "x86-64":
        assert "fma" not in asm and "mulps" in asm
    else:
        assert asm.count("vfmadd") > 4 * asm.count("vaddps")


@needs_gpu
def test_a_captured_graph_follows_a_new_routing():
    parts = torch.ops.fly.quantize(torch.randn(EXPERTS, 64, 256, device="cuda"), "int4")
    x, ids = torch.randn(1500, 256, device="cuda").bfloat16(), ROUTINGS["even"](1500, 2).cuda()
    torch.ops.fly.moe_linear(x, parts, "int4", ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = torch.ops.fly.moe_linear(x, parts, "int4", ids)
    ids.copy_(ROUTINGS["skewed"](1500, 2))
    graph.replay()
    weights = torch.ops.fly.dequantize(parts, "int4", torch.bfloat16)
    assert_within_bound(result, exactly(x.cpu(), weights.cpu(), ids.cpu()))
