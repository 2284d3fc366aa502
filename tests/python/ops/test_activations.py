"""`activations=` of the direct ops: warm calls, tracing, derivatives and errors."""

import functools

import pytest
import torch
from support.narrow import MODES, exact_linear
from support.products import assert_within_bound
from support.targets import DEVICES, assert_same_bits, launches_during, place

ops = torch.ops.fly


def layer(device="cpu"):
    parts = place(ops.quantize(torch.randn(48, 256), "int4"), device)
    return parts, ops.dequantize(parts, "int4", torch.float32)


@pytest.mark.parametrize("device", DEVICES)
def test_calls_that_differ_only_in_their_mode_do_not_share_a_program(device):
    (parts, weight), x = layer(device), torch.randn(2, 3, 256, device=device)
    for mode in [*MODES, None, *MODES]:
        call = functools.partial(ops.linear, x, parts, "int4", activations=mode)
        actual, launches = launches_during(call, "linear")
        exact = exact_linear(x, weight, mode) if mode else x.double() @ weight.double().t()
        assert launches == 1
        assert_within_bound(actual, exact)


@pytest.mark.parametrize("backend", ["fly", "inductor"])
def test_any_number_of_rows_takes_one_compile(backend):
    parts, weight = layer()
    linear = lambda x: ops.linear(x, parts, "int4", activations="int8") * 2  # noqa: E731
    compiled = torch.compile(linear, backend=backend, dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in (torch.randn(rows, 256) for rows in (3, 5, 70)):
            assert_within_bound(compiled(x), 2 * exact_linear(x, weight, "int8"))


def test_no_rows_and_rows_with_gaps():
    (parts, weight), x = layer(), torch.randn(256, 10)[:, ::2].t()
    assert ops.linear(x[:0], parts, "int4", activations="int8").shape == (0, 48)
    assert_within_bound(
        ops.linear(x, parts, "int4", None, None, "int8"), exact_linear(x, weight, "int8")
    )


@pytest.mark.parametrize("compiles", [False, True])
def test_derivatives_pass_straight_through_the_quantiser(compiles):
    (parts, weight), x, bias = layer(), torch.randn(3, 256), torch.randn(48)
    linear = lambda x, bias: ops.linear(x, parts, "int4", bias, None, "mxfp4")  # noqa: E731
    seed, leaves = torch.randn(3, 48), (x.requires_grad_(), bias.requires_grad_())
    result = (torch.compile(linear, backend="fly") if compiles else linear)(*leaves)
    of_x, of_bias = torch.autograd.grad(result, leaves, seed)
    assert_within_bound(of_x, seed.double() @ weight.double())
    assert_within_bound(of_bias, seed.double().sum(0))
    _, tangent = torch.func.jvp(lambda x: linear(x, None), (x.detach(),), (of_x,))
    assert_within_bound(tangent, of_x.double() @ weight.double().t())


def test_vmap_keeps_the_mode():
    weights, x = torch.randn(3, 48, 256), torch.randn(3, 2, 256)
    parts = ops.quantize(weights, "int4")
    actual = torch.vmap(lambda x, *own: ops.linear(x, own, "int4", None, None, "fp8"))(x, *parts)
    assert_within_bound(actual, exact_linear(x, ops.dequantize(parts, "int4", x.dtype), "fp8"))


def test_an_exported_program_keeps_the_mode():
    class Layer(torch.nn.Module):
        def forward(self, x, parts):
            return ops.linear(x, parts, "int4", activations="mxfp6")

    args = torch.randn(3, 256), layer()[0]
    assert_same_bits(torch.export.export(Layer(), args).module()(*args), Layer()(*args))


@pytest.mark.parametrize("mode", ["", "INT8", "int4", "checkpoint"])
def test_an_unknown_mode_is_refused_by_name(mode):
    with pytest.raises(RuntimeError, match=f"fly::linear: .*one of .*'mxfp4'.*not '{mode}'"):
        ops.linear(torch.randn(1, 256), layer()[0], "int4", activations=mode)
