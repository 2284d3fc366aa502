"""Registers `torch.ops.fly.*` (csrc/ops). The compiler's Python is imported only when a call first
needs a program."""

import torch

from fly_torch import _C
from fly_torch._frontend.isolation import plan_with
from fly_torch._ops.checks import CHECKS


def is_direct_op(target: object) -> bool:
    return (
        isinstance(target, torch._ops.OpOverload)
        and target.namespace == "fly"
        and target.overloadpacket.__name__ in CHECKS
    )


def _register() -> None:
    from fly_torch._ops import batching, gradients

    _C.load_ops()
    plan_with("fly_torch._ops.planner")
    for op, check in CHECKS.items():
        torch.library.register_fake(f"fly::{op}", check)
    gradients.register()
    batching.register()


_register()
