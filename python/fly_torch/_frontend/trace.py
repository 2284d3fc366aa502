"""Runs a function as the backend would divide it, with a say in how each kernel runs."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from fly_torch import _C
from fly_torch._frontend.backend import compile_graph
from fly_torch._frontend.calls import Call, RunKernel, is_kernel_call, returns_list
from fly_torch._frontend.direct_ops import DirectOp, direct_op_of
from fly_torch._frontend.programs import run_definition
from fly_torch._frontend.rewrite import Fallback
from fly_torch._frontend.updates import is_update, run_update


def run_natively(call: Call) -> list[torch.Tensor]:
    op, args = call.pack()
    return [each for each in tree_leaves(op(*args)) if each is not None]


def import_kernel(call: Call, chip: str = "cpu") -> tuple[str, list[int]]:
    """The IR that a call runs, and the kernel's integer arguments but for host scalars."""
    sources = _C.sources_of(call.description, chip, call.example())
    if sources.unfused:
        raise ValueError("at this batch size the product is left to the vendor's")
    (kernel,) = sources.kernels
    return kernel.text, [*kernel.sizes, *call.numbers[call.symbol_count :]]


def divert_kernels(module: GraphModule, run_kernel: RunKernel) -> None:
    """Makes a graph, and the graphs inside it, call `run_kernel` in place of our ops."""

    def run_list(*args: Any) -> list[torch.Tensor]:
        return run_kernel(Call.unpack(*args))

    def run_single(*args: Any) -> torch.Tensor:
        return run_list(*args)[0]

    def update(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return run_update(run_kernel, *args, **kwargs)

    def definition_of(op: DirectOp) -> Callable[..., Any]:
        return lambda *args, **kwargs: run_definition(op, run_kernel, *args, **kwargs)

    for each in module.modules():
        if isinstance(each, GraphModule):
            for node in each.graph.nodes:
                if is_kernel_call(node.target):
                    node.target = run_list if returns_list(node.target) else run_single
                elif is_update(node):
                    node.target = update
                elif op := direct_op_of(node.target):
                    node.target = definition_of(op)
            each.recompile()


class _Boxed:
    """As AOTAutograd calls a compiled graph."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        # The wrapper of a backward graph copies only the instance's attributes.
        self._boxed_call = True

    def __call__(self, args: Sequence[Any]) -> Any:
        return self._module.forward(*args)


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    run_kernel: RunKernel,
    dynamic: bool = False,
    stands_aside: bool = False,
    chip: str | None = None,
) -> tuple[Any, list[Fallback]]:
    """Gives the function's result, and what Inductor would have compiled, which runs eagerly.
    Unless it `stands_aside`, as the backend does, it takes all the integer work that it can. It
    takes attention as it would on `chip`."""
    fallbacks: list[Fallback] = []

    def interpret(module: GraphModule, *_: object, **__: object) -> Any:
        divert_kernels(module, run_kernel)
        return _Boxed(module)

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_graph(
                module,
                inputs,
                {},
                stands_aside=stands_aside,
                record=fallbacks.extend,
                chip=chip,
                inner_compile=interpret,
            )

    with _own_code(function) as traced:
        return torch.compile(traced, backend=backend, dynamic=dynamic)(*args), fallbacks


@contextlib.contextmanager
def _own_code(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Keeps this compile out of the function's own cache, where it would count as a recompile."""

    def call(*args: Any) -> Any:
        return function(*args)

    traced = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    # The functions around a graph break still get entries, which must not stop the next trace.
    with torch._dynamo.config.patch(recompile_limit=1 << 16, accumulated_recompile_limit=1 << 16):
        try:
            yield traced
        finally:
            torch._dynamo.reset_code(traced.__code__)
