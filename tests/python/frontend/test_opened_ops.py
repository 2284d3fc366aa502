"""Under `torch.compile` a direct op opens into graph IR, and fuses with its neighbours."""

import functools

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch._frontend import bodies
from fly_torch._frontend.trace import run_natively, trace
from support.formats import random_parts
from support.kernels import run_python
from support.products import assert_within_bound
from support.targets import (
    DEVICES,
    MAIN_TARGETS,
    assert_same_bits,
    launches_during,
    place,
    random_bits,
    run,
)

ops = torch.ops.fly


def layer(format, n=64, k=128):
    return fly_torch.quantize_(torch.nn.Sequential(torch.nn.Linear(k, n).bfloat16()), format)[0]


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_two_packed_layers_are_one_kernel(dynamic, target):
    gate, up, x = layer("int4"), layer("mxfp4"), torch.randn(2, 7, 128).bfloat16()
    with torch.no_grad():
        exact = gate(x).double() * up(x).double()
        if target == "cuda":
            gate, up = gate.cuda(), up.cuda()
        actual = run(lambda x: gate(x) * up(x), x, target=target, dynamic=dynamic)
    assert_within_bound(actual, exact)


def test_a_dequantised_weight_is_never_stored():
    def function(x, *parts):
        return F.linear(x, ops.dequantize(parts, "mxfp4", x.dtype) * 2)

    x, parts = torch.randn(4, 128), random_parts("mxfp4", 64, 128, tame=True)
    assert_within_bound(run(function, x, *parts), function(x, *parts).double())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_op_opens_and_gives_its_own_results(dynamic, device):
    def every_op(x, ids, tiles, codes, parts, experts):
        return (
            ops.linear(x.transpose(0, 1), parts, "mxfp4"),
            ops.linear(x[0, 0], parts, "mxfp4"),
            ops.moe_linear(x, experts, "mxfp4", ids),
            ops.moe_linear(x, experts, "mxfp4", tiles),
            ops.dequantize(parts, "mxfp4", torch.float16),
            ops.unpack(codes, 3, True, count=x.shape[1]),
            ops.pack(ids, 2),
            ops.quantize(x.flatten(0, 1), "int4")[1],
        )

    experts = [each.unflatten(0, (4, 64)) for each in random_parts("mxfp4", 256, 128, tame=True)]
    parts = [each[1].clone() for each in experts]
    x, ids, tiles = torch.randn(3, 5, 128), torch.randint(4, (3, 5, 2)), torch.randint(4, (3,))
    args = place((x, ids, tiles, random_bits(6, 9), parts, experts), device)
    compiled = torch.compile(every_op, backend="fly", dynamic=dynamic, options={"strict": True})
    compiled(*args)
    actual, calls = launches_during(lambda: compiled(*args), op="")
    assert_same_bits(actual, every_op(*args))
    assert calls == launches_during(lambda: compiled(*args))[1] > 0


def test_one_graph_serves_every_batch_and_trains():
    packed = layer("nf4")
    compiled = torch.compile(packed, backend="fly", dynamic=True)
    for step, rows in enumerate((3, 17, 400)):
        x = torch.randn(2, rows, 128).bfloat16().requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = compiled(x)
        expected = packed(x)
        backward = functools.partial(torch.autograd.grad, actual.square().sum(), x)
        (gradient,), direct = launches_during(backward, op="linear")
        assert not direct
        assert_same_bits(actual, expected)
        assert_same_bits(gradient, torch.autograd.grad(expected.square().sum(), x))


def test_errors_are_the_direct_ops_own():
    experts = [each.unflatten(0, (4, 64)) for each in random_parts("mxfp4", 256, 128)]
    with pytest.raises(IndexError, match="fly::moe_linear: an expert id"):
        torch.compile(lambda x, ids: ops.moe_linear(x, experts, "mxfp4", ids), backend="fly")(
            torch.ones(2, 128), torch.tensor([1, 4])
        )
    with pytest.raises(IndexError, match="does not fit"):
        torch.compile(lambda a: ops.pack(a + 1, 4), backend="fly")(torch.tensor([1, 15]))
    fly_torch.register_format("gamma", lambda codes: codes.float().lgamma())
    with pytest.raises(RuntimeError, match=r"cannot take aten\.lgamma"):
        torch.compile(lambda a: ops.dequantize([a], "gamma", torch.float32), backend="fly")(
            random_bits(4, 4)
        )


def test_like_layers_are_traced_and_compiled_once(monkeypatch):
    traces, make_fx = [], bodies.make_fx
    model = torch.nn.Sequential(*(layer("int8", 96, 96) for _ in range(12)))
    monkeypatch.setattr(bodies, "make_fx", lambda *args: traces.append(args) or make_fx(*args))
    with torch.no_grad():
        for rows in (3, 3, 9):
            calls = []
            x = torch.randn(rows, 96).bfloat16()
            trace(model, [x], lambda call, seen=calls: seen.append(call) or run_natively(call))
            assert (len(calls), len({call.digest for call in calls})) == (12, 1)
    assert len(traces) == 1


def test_a_cached_graph_does_not_outlive_a_users_format(tmp_path):
    for factor in (2, 3):
        run_python(
            f"""
            import fly_torch, torch
            fly_torch.register_format("mine", lambda codes: codes * {factor}.0)
            decode = lambda codes: torch.ops.fly.dequantize([codes], "mine", torch.float32)
            codes = torch.arange(8, dtype=torch.uint8).view(2, 4)
            assert torch.equal(torch.compile(decode, backend="fly")(codes), codes * {factor}.0)
            """,
            TORCHINDUCTOR_CACHE_DIR=str(tmp_path),
        )
