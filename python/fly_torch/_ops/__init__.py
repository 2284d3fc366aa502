"""Registers `torch.ops.fly.*` (csrc/ops). The compiler's Python is imported only when a call first
needs a program."""

import functools

import torch

from fly_torch import _C
from fly_torch._frontend.direct_ops import DIRECT_OPS, DirectOp
from fly_torch._frontend.isolation import plan_with
from fly_torch._ops import definitions
from fly_torch._ops.checks import CHECKS


def _register() -> None:
    from fly_torch._ops import batching, gradients

    _C.load_ops()
    plan_with("fly_torch._frontend.planner")
    for op, check in CHECKS.items():
        torch.library.register_fake(f"fly::{op}", check)
        compute = functools.partial(definitions.compute, op)
        DIRECT_OPS[op] = DirectOp(check, compute, definitions.fault_of(op))
    gradients.register()
    batching.register()


_register()
