"""Runs a direct op outside any graph: each of its bodies becomes our kernels, and views."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Interpreter
from torch.utils._pytree import tree_leaves

from fly_torch._frontend.bodies import Traced
from fly_torch._frontend.calls import Call, RunKernel, is_kernel_call, returns_list
from fly_torch._frontend.direct_ops import Body, DirectOp, direct_op_of
from fly_torch._frontend.isolation import isolated
from fly_torch._frontend.lengths import graph_for
from fly_torch._frontend.rewrite import rewrite_graph


@functools.lru_cache(1024)
def _as_kernels(traced: Traced) -> GraphModule:
    with isolated(), enable_python_dispatcher():
        module = GraphModule(traced.module, copy.deepcopy(traced.module.graph))
        fallbacks = rewrite_graph(module.graph, strict=False, takes_all=True)
    if fallbacks:
        raise ValueError(f"the compiler cannot take {fallbacks[0].op}, as {fallbacks[0].reason}")
    for node in module.graph.nodes:
        if node.op == "get_attr":
            raise ValueError("a table of over 4,096 elements must be one of the parts")
        if direct_op_of(node.target):
            raise ValueError(f"the compiler cannot take this call of {node.target}")
    return module


class _Kernels(Interpreter):
    def __init__(self, module: GraphModule, run_kernel: RunKernel) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._run_kernel = run_kernel

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not is_kernel_call(target):
            return target(*args, **kwargs)
        outputs = self._run_kernel(Call.unpack(*args))
        return outputs if returns_list(target) else outputs[0]


def run_body(
    body: Body, tensors: Sequence[Tensor], device: torch.device, run_kernel: RunKernel
) -> Any:
    module, settings = graph_for(body, tensors, _as_kernels)
    kernels = _Kernels(module, lambda call: run_kernel(call.on_device(device)))
    return kernels.run(*tensors, *settings)


def run_definition(op: DirectOp, run_kernel: RunKernel, *args: Any, **kwargs: Any) -> Any:
    """Gives what the op would, with a say in how each kernel runs."""
    expected = op.check(*args, **kwargs)
    run = functools.partial(run_body, device=tree_leaves(expected)[0].device, run_kernel=run_kernel)
    results = op.compute(run, tree_leaves(expected), *args, **kwargs)
    return results if isinstance(expected, list) else results[0]
