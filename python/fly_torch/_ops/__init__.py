"""Registers `torch.ops.fly.*` (csrc/DirectOps.cpp). The compiler's Python is imported only when a
call first needs a program."""

import ctypes
import json
import threading
from typing import Any

import torch

from fly_torch import _native
from fly_torch._ops.checks import CHECKS

_reply = threading.local()


def _plan(call: bytes) -> int:
    """No exception can pass through C."""
    reply: dict[str, Any]
    try:
        from fly_torch._ops.planner import plan

        reply = plan(json.loads(call))
    except BaseException as error:
        reply = {"error": str(error) or type(error).__name__}
    _reply.text = ctypes.create_string_buffer(json.dumps(reply).encode())
    return ctypes.addressof(_reply.text)


_planner = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(_plan)


def is_direct_op(target: object) -> bool:
    return (
        isinstance(target, torch._ops.OpOverload)
        and target.namespace == "fly"
        and target.overloadpacket.__name__ in CHECKS
    )


def _register() -> None:
    from fly_torch._ops import batching, gradients

    _native.request("register_ops", planner=ctypes.cast(_planner, ctypes.c_void_p).value)
    for op, check in CHECKS.items():
        torch.library.register_fake(f"fly::{op}", check)
    gradients.register()
    batching.register()


_register()
