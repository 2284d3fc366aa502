"""Runs the direct ops on torch's own kernels, on a device whose chip the compiler does not know."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from fly_torch import _C
from fly_torch._frontend.bodies import Traced, trace_body
from fly_torch._frontend.direct_ops import DIRECT_OPS, Body, DirectOp
from fly_torch._frontend.dispatch import never_traced
from fly_torch._frontend.isolation import isolated

# Each row that picks its own weights gets a copy of them.
_PICKING_ROWS = 16

_library = torch.library.Library("fly_plain", "DEF")


@functools.lru_cache(1024)
def _on_device(traced: Traced, device: torch.device) -> GraphModule:
    """A body may make its tables on the CPU, so it is its graph that runs."""
    module = GraphModule(traced.module, copy.deepcopy(traced.module.graph))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            setattr(module, node.target, getattr(module, node.target).to(device))
        elif "device" in node.kwargs:
            node.update_kwarg("device", device)
    module.recompile()
    return module


def run_plainly(op: DirectOp, *args: Any) -> list[Tensor]:
    expected = tree_leaves(op.check(*args))

    def run(body: Body, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        module = _on_device(trace_body(body, tensors), expected[0].device)
        # The graph's views were traced on contiguous tensors.
        dense = [each.contiguous() for each in tensors]
        if body.batched < 2:
            return list(module(*dense))
        pieces = zip(*(each.split(_PICKING_ROWS) for each in dense[: body.batched]), strict=True)
        results = [module(*piece, *dense[body.batched :]) for piece in pieces]
        return [torch.cat(each) for each in zip(*results, strict=True)]

    try:
        return op.compute(run, expected, *args)
    except IndexError as error:
        raise IndexError(f"{op.fault}: {error}") from None


@never_traced
def _kernel(op: DirectOp, *args: Any) -> list[Tensor]:
    with isolated():
        return run_plainly(op, *args)


@functools.cache
def define(name: str) -> None:
    """Makes the op's twin that csrc/ops/DirectCall.h calls, which always gives a list."""
    schema = str(getattr(torch.ops.fly, name).default._schema)
    _library.define(f"{schema.removeprefix('fly::').partition(' -> ')[0]} -> Tensor[]")
    kernel = functools.partial(_kernel, DIRECT_OPS[name])
    _library.impl(
        name, functools.partial(_C.call_keeping_error, kernel, []), "CompositeExplicitAutograd"
    )
