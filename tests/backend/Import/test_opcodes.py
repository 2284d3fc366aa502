"""The sign of a dtype picks the opcode at every width, and leaves no other trace in the IR."""

import re

import fly_torch
import pytest
import torch

# A function of two tensors, its unsigned opcode and its signed one.
SIGN_SENSITIVE = {
    "to float": (lambda a, b: a.double(), "uitofp", "sitofp"),
    "divide": (lambda a, b: a.div(b, rounding_mode="trunc"), "divui", "divsi"),
    "remainder": (torch.fmod, "remui", "remsi"),
    "shift": (lambda a, b: a >> 3, "shrui", "shrsi"),
    "less": (torch.lt, "cmpi ult", "cmpi slt"),
    "at least": (torch.ge, "cmpi uge", "cmpi sge"),
    "minimum": (torch.minimum, "minui", "minsi"),
    "maximum": (torch.maximum, "maxui", "maxsi"),
    "amax": (lambda a, b: a.amax(), "reduce maxui", "reduce maxsi"),
    "argmin": (lambda a, b: a.argmin(), "reduce minui", "reduce minsi"),
    "extend": (lambda a, b: a.long(), "extui", "extsi"),
}


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_the_sign_picks_the_opcode(bits, signed):
    dtype = getattr(torch, f"{'' if signed else 'u'}int{bits}")
    for name, (function, *opcodes) in SIGN_SENSITIVE.items():
        if name == "extend" and bits == 64:
            continue
        args = torch.ones(9, dtype=dtype), torch.ones(9, dtype=dtype)
        (kernel,) = fly_torch.explain(function, *args).kernels
        assert opcodes[signed] in kernel.mlir, name
        assert opcodes[not signed] not in kernel.mlir, name
        assert f"!fly.memref<{'' if signed else 'u'}i{bits}," in kernel.mlir
        assert not re.search(r"\b[su]i\d", re.sub(r"!fly\.memref<\w+", "", kernel.mlir))


def test_a_bool_is_unsigned():
    args = torch.ones(9, dtype=torch.bool), torch.ones(9, dtype=torch.bool)
    (kernel,) = fly_torch.explain(lambda a, b: (a.int(), a.float(), a > b), *args).kernels
    assert all(opcode in kernel.mlir for opcode in ("extui", "uitofp", "cmpi ugt"))
    assert not re.search("extsi|sitofp|sgt", kernel.mlir)
