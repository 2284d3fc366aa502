"""The functions that need not equal eager bit for bit, and the bound that they keep instead."""

import functools

import torch
import torch.nn.functional as F

_NAMES = "exp exp2 expm1 log log2 log1p sigmoid tanh erf sin cos sqrt rsqrt"
FUNCTIONS = {
    **{name: getattr(torch, name) for name in _NAMES.split()},
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def assert_as_close_as_eager(actual, eager, exact, name=""):
    """`exact` is the result in float64."""
    actual, eager, exact = actual.cpu(), eager.cpu(), exact.cpu()
    assert (actual.dtype, actual.shape) == (eager.dtype, eager.shape), name
    info = torch.finfo(eager.dtype)
    unit = info.eps / 2 * exact.abs().clamp(info.tiny).frexp()[1].double().exp2()
    close = (actual.double() - exact).abs() <= (eager.double() - exact).abs() + unit
    same = (actual == eager) | (actual.isnan() & eager.isnan())
    right = same | (close & eager.isfinite())
    right &= (actual.signbit() == eager.signbit()) | (eager != 0) | (actual != 0)
    wrong = [each[~right][:4].tolist() for each in (actual, eager, exact)]
    assert right.all(), f"{name}: {int((~right).sum())} wrong; ours, eager's and exact are {wrong}"
