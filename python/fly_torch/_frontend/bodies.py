"""Turns a plain-PyTorch function into a graph of nothing but our kernels and views."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from fly_torch._frontend.graph_editor import call_before
from fly_torch._frontend.products import PRODUCTS
from fly_torch._frontend.rewrite import rewrite_graph
from fly_torch._ops import is_direct_op
from fly_torch._ops.checks import Spec

_EXAMPLE_ROWS = 2


@dataclass(frozen=True)
class Body:
    """`function(*settings, *tensors)`. The first `batched` tensors share any number of rows."""

    function: Callable[..., Sequence[Tensor]]
    settings: tuple[Any, ...]
    batched: int = 0

    def graph(self, tensors: Sequence[Tensor]) -> GraphModule:
        specs = [Spec.of(each) for each in tensors]
        specs[: self.batched] = [Spec(dtype, shape[1:]) for dtype, shape in specs[: self.batched]]
        with _disable_current_modes(), unset_fake_temporarily():
            return _trace(self, tuple(specs))


def _build_in_tables(module: GraphModule) -> None:
    """Makes constants of the tensors that a function reads from around it."""
    lift = torch.ops.aten.lift_fresh_copy.default
    for table in module.graph.find_nodes(op="get_attr"):
        for user in [each for each in table.users if each.target is not lift]:
            user.replace_input_with(table, call_before(user, lift, table))


@functools.lru_cache(1024)
def _trace(body: Body, specs: tuple[Spec, ...]) -> GraphModule:
    """On the CPU, which needs no device and cannot disturb a stream's capture."""
    environment = ShapeEnv()
    source = ConstantSource("rows")
    symbol = environment.create_symbol(_EXAMPLE_ROWS, source, DimDynamic.DYNAMIC)
    rows: Any = environment.create_symintnode(symbol, hint=_EXAMPLE_ROWS, source=source)

    def function(*tensors: Tensor) -> list[Tensor]:
        results = body.function(*body.settings, *tensors)
        return [each.clone(memory_format=torch.contiguous_format) for each in results]

    table = {op: rule for op, rule in select_decomp_table().items() if op not in PRODUCTS}
    mode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)
    with mode, enable_python_dispatcher(), torch.no_grad():
        examples = [
            Spec(dtype, (rows, *shape) if position < body.batched else shape).empty("cpu")
            for position, (dtype, shape) in enumerate(specs)
        ]
        functional = dispatch_functionalize(function, FunctionalTensorMode())
        module: GraphModule = make_fx(functional, table)(*examples)
        _build_in_tables(module)
        fallbacks = rewrite_graph(module.graph, strict=False, takes_all=True)
    if fallbacks:
        raise ValueError(f"the compiler cannot take {fallbacks[0].op}, as {fallbacks[0].reason}")
    for node in module.graph.nodes:
        if node.op == "get_attr":
            raise ValueError("a table of over 4,096 elements must be one of the parts")
        if is_direct_op(node.target):
            raise ValueError(f"a format may call fly.unpack, but not {node.target}")
    assert not environment.replacements, "the graph must serve any number of rows"
    return module
