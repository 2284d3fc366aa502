"""Products under `torch.compile`: batch sizes, memory, gradients, graphs, streams and tuning."""

import functools
import re

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from decodes import allocated_bytes
from fly_torch._tools.workloads import WORKLOADS
from support.products import assert_within_bound
from support.targets import AMD_CHIPS, DEVICES, gpu_launches_during, launches_during, needs_gpu

make, decode = WORKLOADS["int4"]


def linear(x, *parts):
    return F.linear(x, decode(*parts))


def activations(m, k, device):
    return torch.randn(m, k, device=device).bfloat16()


def check(actual, x, parts):
    assert_within_bound(actual, x.double() @ decode(*parts).double().t())


@pytest.mark.parametrize("device", DEVICES)
class TestOnDevice:
    def test_one_graph_serves_every_batch(self, device):
        def layer(x, bias, *parts):
            return (F.linear(x, decode(*parts), bias) * 2).float()

        compiled = torch.compile(layer, backend="fly", dynamic=True, options={"strict": True})
        parts, bias = make(200, 384, device), torch.randn(200, device=device).bfloat16()
        compiled(activations(14, 384, device).view(2, 7, 384), bias, *parts)
        with torch.compiler.set_stance("fail_on_recompile"):
            for length in (2, 5, 17, 32, 100, 700):
                x = activations(2 * length, 384, device).view(2, length, 384)
                actual, launches = launches_during(lambda: compiled(x, bias, *parts))  # noqa: B023
                exact = F.linear(x.double(), decode(*parts).double(), bias.double()) * 2
                assert_within_bound(actual, exact, torch.bfloat16)
                assert launches == 1

    @pytest.mark.parametrize(
        "product",
        [lambda x, w: x[0] @ w, lambda x, w: w @ x[0].t(), lambda x, w: x @ w.view(2, 256, 128)],
        ids=["mm", "weights on the left", "bmm"],
    )
    def test_a_large_batch_goes_to_the_vendor(self, product, device):
        def function(x, *parts):
            return product(x, decode(*parts).to(x.dtype))

        parts, x = make(256, 256, device), activations(1200, 256, device).view(2, 600, 256)
        x = x.float() if device == "cpu" else x
        actual = torch.compile(function, backend="fly")(x, *parts)
        assert_within_bound(actual, product(x.double(), decode(*parts).double()))
        report = fly_torch.explain(function, x, *parts)
        assert [len(report.kernels), len(report.fallbacks)] == [1, 1]
        assert "vendor" in report.fallbacks[0].reason
        assert "fly.reduce" not in report.kernels[0].mlir

    @pytest.mark.parametrize("m", [1, 64])
    def test_only_the_output_is_allocated_and_runs_agree(self, m, device):
        compiled = torch.compile(linear, backend="fly")
        x, parts = activations(m, 1024, device), make(512, 1024, device)
        first = compiled(x, *parts)
        check(first, x, parts)
        assert allocated_bytes(lambda: compiled(x, *parts)) == first.nbytes
        assert all(torch.equal(compiled(x, *parts), first) for _ in range(20))

    def test_gradients_flow_with_no_decoded_copy_saved(self, device):
        def adapted(x, down, up, *parts):
            return linear(x, *parts) + x @ down @ up

        parts, x = make(256, 384, device), activations(8, 384, device).requires_grad_()
        adapters = [
            activations(*shape, device).mul(0.1).requires_grad_() for shape in ((384, 4), (4, 256))
        ]
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            result = torch.compile(adapted, backend="fly")(x, *adapters, *parts)
        assert max(tensor.nbytes for tensor in saved) == parts[0].nbytes
        upstream = torch.randn_like(result)
        (gradient, _), launches = launches_during(
            lambda: torch.autograd.grad(result, (x, adapters[0]), upstream)
        )
        weight = decode(*parts).double() + (adapters[0].double() @ adapters[1].double()).t()
        assert_within_bound(gradient, upstream.double() @ weight.detach())
        assert launches

    def test_a_gated_block_is_two_kernels(self, device):
        def block(x, gate, up, down):
            return x + linear(F.silu(linear(x, *gate)) * linear(x, *up), *down)

        x, weights = activations(4, 128, device), [make(128, 128, device) for _ in range(3)]
        compiled = torch.compile(block, backend="fly", options={"strict": True})
        compiled(x, *weights)
        actual, launches = launches_during(lambda: compiled(x, *weights))
        assert_within_bound(actual / 2, block(x, *weights).double() / 2)
        assert launches == 2

    @pytest.mark.long
    def test_max_autotune_fuses_one_row(self, device, count_compiled, monkeypatch):
        x, parts = activations(1, 1152, device), make(328, 1152, device)
        compiled = torch.compile(linear, backend="fly", mode="max-autotune-no-cudagraphs")
        check(compiled(x, *parts), x, parts)
        assert allocated_bytes(lambda: compiled(x, *parts)) <= 1024
        assert count_compiled("schedule") == (device == "cuda")
        assert count_compiled() == (16 if device == "cuda" else 1)

        torch.compiler.reset()
        monkeypatch.setattr("fly_torch._frontend.tuning._fastest", None)
        with torch._inductor.config.patch(force_disable_caches=True):
            check(compiled(x, *parts), x, parts)


def test_a_cpu_without_bfloat16_fuses_any_batch():
    args = activations(600, 256, "cpu"), *make(64, 256, "cpu")
    assert not fly_torch.explain(linear, *args, target="x86-64-v3").fallbacks


def test_an_epilogue_follows_the_vendors_product():
    def layer(x, bias, *parts):
        return (F.linear(x, decode(*parts).float(), bias) * bias).half()

    args = torch.randn(300, 256), torch.randn(64), *make(64, 256, "cpu")
    assert len(fly_torch.explain(layer, *args).kernels) == 2
    assert_within_bound(torch.compile(layer, backend="fly")(*args), layer(*args).double())


@pytest.mark.long
def test_changing_depths_settle_on_the_vendor(count_compiled):
    def ternary(x, *parts):
        return F.linear(x, WORKLOADS["ternary"].decode(*parts))

    compiled = torch.compile(ternary, backend="fly", dynamic=True)
    for k in range(20, 140, 4):
        x, parts = activations(3, k, "cpu"), WORKLOADS["ternary"].make(90, k, "cpu")
        assert_within_bound(compiled(x, *parts), ternary(x, *parts).double())
    assert 0 < count_compiled() <= 16 + 5


def experts(x, ids, *parts):
    weights = decode(*(part[ids].flatten(0, 1) for part in parts))
    return torch.bmm(x[:, None], weights.unflatten(0, (len(ids), -1)).mT)


def test_an_expert_out_of_range_is_an_error():
    parts = [part.unflatten(0, (4, 16)) for part in make(64, 128, "cpu")]
    with pytest.raises(IndexError, match="out of range"):
        torch.compile(experts, backend="fly")(
            activations(2, 128, "cpu"), torch.tensor([1, 4]), *parts
        )


@needs_gpu
@pytest.mark.parametrize("m", [2, 600])
def test_graphs_and_streams_on_a_gpu(m):
    compiled, parts = torch.compile(linear, backend="fly"), make(1024, 1024, "cuda")
    inputs = [activations(m, 1024, "cuda") for _ in range(4)]
    compiled(inputs[0], *parts)
    # At the large batch our kernel decodes, for the vendor's product.
    counting = functools.partial(gpu_launches_during, alone=m == 2)

    def on_a_stream(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [compiled(x, *parts) for _ in range(8)][-1]

    results, launches = counting(lambda: [on_a_stream(x) for x in inputs])
    assert launches == 4 * 8
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = compiled(inputs[0], *parts)
    for x, result in zip(inputs, results, strict=True):
        check(result, x, parts)
        inputs[0].copy_(x)
        assert counting(graph.replay)[1] == 1
        assert torch.equal(replayed, result)


@needs_gpu
def test_experts_need_no_synchronisation_on_a_gpu():
    parts = [part.unflatten(0, (8, 128)) for part in make(1024, 256, "cuda")]
    x, ids = activations(3, 256, "cuda"), torch.tensor([1, 4, 7], device="cuda")
    compiled = torch.compile(experts, backend="fly")
    compiled(x, ids, *parts)
    assert gpu_launches_during(lambda: compiled(x, ids, *parts))[1] == 1
    # Capture fails at any synchronisation.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x, ids, *parts)
    ids.copy_(torch.tensor([6, 0, 6]))
    assert gpu_launches_during(graph.replay)[1] == 1
    assert_within_bound(result, experts(x, ids, *parts).double())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w, *parts: x @ w[parts[2][:, 0].long()], "neither matrix"),
        (lambda x, w, *parts: x.double() @ decode(*parts).double(), "only products of float16"),
        (lambda x, w, *parts: torch.addmm(x, x, decode(*parts), alpha=2), "alpha"),
        (lambda x, w, *parts: (d := decode(*parts)) @ d.t(), "part of the decode"),
    ],
)
def test_other_products_are_left_with_a_reason(function, reason):
    args = activations(4, 128, "cpu"), activations(16, 512, "cpu"), *make(128, 128, "cpu")
    (fallback,) = (each for each in fly_torch.explain(function, *args).fallbacks if "mm" in each.op)
    assert reason in fallback.reason


@pytest.mark.parametrize(
    ("chip", "m", "instruction"),
    [
        *((chip, 16, "v_mfma_f32_16x16x16_?bf16") for chip in AMD_CHIPS[:2]),
        ("gfx950", 16, "v_mfma_f32_16x16x32_bf16"),
        *((chip, 16, "v_wmma_f32_16x16x16_bf16") for chip in AMD_CHIPS[3:]),
        ("sm_80", 64, r"mma\.sync"),
        ("sm_90", 1, r"(mul|fma)\.rn\.bf16x2"),
        ("sm_90", 64, r"wgmma\.mma_async"),
        ("sm_120", 64, r"mma\.sync"),
        ("x86-64-v4", 1, "vfmadd.*zmm"),
    ],
)
def test_the_chips_matrix_instruction_is_used(chip, m, instruction):
    args = activations(m, 1024, "cpu"), *make(4096, 1024, "cpu")
    kernels = fly_torch.explain(linear, *args, target=chip).kernels
    assert sum(bool(re.search(instruction, each.asm)) for each in kernels) == 1
    assert m > 16 or len(kernels) == 1
