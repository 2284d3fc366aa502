"""A repeated call of a direct op enters Python only for a derivative or a mode."""

import contextlib
import sys

import fly_torch
import pytest
import torch
from support.formats import random_parts
from support.targets import DEVICES, place
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

ops = torch.ops.fly


def example(op, device):
    parts, x = random_parts("int8", 16, 64, tame=True), torch.randn(2, 3, 64)
    experts, ids = [torch.stack([part, part]) for part in parts], torch.randint(2, (2, 3))
    calls = {
        "dequantize": (parts, "int8", torch.bfloat16),
        "quantize": (x[0], "int8"),
        "linear": (x, parts, "int8", torch.randn(16)),
        "moe_linear": (x, experts, "int8", ids),
    }
    return place(calls[op], device)


def python_entered_by(call, *args):
    """Also proves that a kernel of ours ran."""
    call(*args)
    entered, before = [], fly_torch._C.launch_count()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    call(*args)
    sys.setprofile(None)
    assert fly_torch._C.launch_count() > before
    return entered


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, forward_ad.dual_level])
@pytest.mark.parametrize("op", ["dequantize", "quantize", "linear", "moe_linear"])
def test_no_python_without_a_derivative(op, mode, device):
    args = example(op, device)
    with mode():
        assert not python_entered_by(getattr(ops, op).default._op, *args)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parameter_matters_only_with_gradients_on(mode, device):
    x, parts, format, bias = example("linear", device)
    args = x, parts, format, torch.nn.Parameter(bias)
    with mode():
        assert not python_entered_by(ops.linear.default._op, *args)
        assert not ops.linear(*args).requires_grad
    assert python_entered_by(ops.linear.default._op, *args)
    assert ops.linear(*args).requires_grad


def test_tensors_from_inference_mode_enter_no_python():
    x, *others = example("linear", "cpu")
    with torch.inference_mode():
        x = x.clone()
    assert not python_entered_by(ops.linear.default._op, x, *others)


@pytest.mark.parametrize("device", DEVICES)
def test_a_tangent_passes_under_no_grad(device):
    x, parts, format, bias = example("linear", device)
    ops.linear(x, parts, format, bias)
    with torch.no_grad(), forward_ad.dual_level():
        of_x = ops.linear(forward_ad.make_dual(x, 2 * x), parts, format, bias)
        assert torch.equal(forward_ad.unpack_dual(of_x).tangent, ops.linear(2 * x, parts, format))
        of_bias = ops.linear(x, parts, format, forward_ad.make_dual(bias, 2 * bias))
        assert torch.equal(forward_ad.unpack_dual(of_bias).tangent, 2 * bias.expand(2, 3, -1))
        with pytest.raises(RuntimeError, match="no tangent"):
            ops.linear(x, [parts[0], forward_ad.make_dual(parts[1], parts[1].clone())], format)


def test_what_lies_below_autograd_still_sees_a_warm_call():
    x, *others = example("linear", "cpu")
    negated, seen = ops.linear(-x, *others), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with torch.no_grad():
        assert torch.equal(ops.linear(torch._neg_view(x), *others), negated)
        with Watch():
            ops.linear(x, *others)
    assert seen == [ops.linear.default]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [2, 150])
def test_a_result_is_made_in_its_final_shape(rows, device):
    """At the larger batch, torch's own product writes it."""
    codes, scales = place([torch.randint(-9, 9, (16, 64)).char(), torch.ones(16, 1)], device)
    x = torch.randint(-4, 5, (3, rows, 64), device=device).float()[1:]
    actual = ops.linear(x, [codes, scales], "int8")
    assert torch.equal(actual, x @ codes.float().T) and actual.is_contiguous()


def test_an_error_keeps_its_words_on_the_way_through_python():
    x, experts, format, ids = example("moe_linear", "cpu")
    with pytest.raises(IndexError, match="an expert id"):
        ops.moe_linear(x.requires_grad_(), experts, format, ids + 2)
    with pytest.raises(RuntimeError, match="expected x to have 64 columns"):
        ops.moe_linear(x[..., :32], experts, format, ids)
    with pytest.raises(RuntimeError, match="can be quantised to"):
        ops.quantize(x[0], "awq")
