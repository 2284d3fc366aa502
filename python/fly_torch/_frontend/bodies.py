"""Traces the plain-PyTorch functions that define the direct ops."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._pytree import tree_flatten, tree_unflatten

from fly_torch._frontend.direct_ops import Body
from fly_torch._frontend.fakes import Spec
from fly_torch._frontend.graph_editor import call_before
from fly_torch._frontend.isolation import isolated
from fly_torch._frontend.narrow import narrow_product
from fly_torch._frontend.sizes import expr_of

aten = torch.ops.aten

_EXAMPLE_ROWS = 2
# Inductor would take some of these apart.
PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, narrow_product)


@dataclass(frozen=True, eq=False)
class Traced:
    """A body as a graph on the CPU, which needs no device and cannot disturb a stream's capture."""

    module: GraphModule
    # The symbol for the rows of the batched tensors. With none, the graph has the caller's symbols.
    rows: sympy.Symbol | None = None


def _build_in_tables(module: GraphModule) -> None:
    """Makes constants of the tensors that a function reads from around it."""
    lift = aten.lift_fresh_copy.default
    for table in module.graph.find_nodes(op="get_attr"):
        for user in [each for each in table.users if each.target is not lift]:
            user.replace_input_with(table, call_before(user, lift, table))


def trace_with(body: Body, specs: Sequence[Spec], mode: FakeTensorMode) -> GraphModule:
    """The graph takes the tensors, and then the settings that are symbolic."""
    leaves, structure = tree_flatten(body.settings)
    symbolic = [at for at, each in enumerate(leaves) if isinstance(each, torch.SymInt)]

    def function(*args: Any) -> list[Tensor]:
        given = dict(zip(symbolic, args[len(specs) :], strict=True))
        settings = [given.get(at, each) for at, each in enumerate(leaves)]
        results = body.function(*tree_unflatten(settings, structure), *args[: len(specs)])
        return [each.clone(memory_format=torch.contiguous_format) for each in results]

    table = {op: rule for op, rule in select_decomp_table().items() if op not in PRODUCTS}
    with mode, enable_python_dispatcher():
        examples = [*(spec.empty("cpu") for spec in specs), *(leaves[at] for at in symbolic)]
        functional = dispatch_functionalize(function, FunctionalTensorMode())
        module: GraphModule = make_fx(functional, table)(*examples)
        _build_in_tables(module)
    module.graph.eliminate_dead_code()
    return module


def symbolic_mode(environment: ShapeEnv) -> FakeTensorMode:
    mode: FakeTensorMode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)
    return mode


def new_size(mode: FakeTensorMode, example: int = _EXAMPLE_ROWS) -> Any:
    dynamic: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC])
    return mode.from_tensor(torch.empty(example, device="meta"), symbolic_context=dynamic).shape[0]


@functools.lru_cache(1024)
def _trace_for_any_rows(body: Body, specs: tuple[Spec, ...]) -> Traced:
    environment = ShapeEnv()
    mode = symbolic_mode(environment)
    rows = new_size(mode)
    batched = [Spec(dtype, (rows, *shape)) for dtype, shape in specs[: body.batched]]
    module = trace_with(body, [*batched, *specs[body.batched :]], mode)
    assert not environment.replacements, "the graph must serve any number of rows"
    return Traced(module, expr_of(rows))


def trace_body(body: Body, tensors: Sequence[Tensor]) -> Traced:
    """Traces once for each layout of the sizes besides the rows, unless those are symbolic too."""

    def settle(value: Any) -> Any:
        is_known = isinstance(value, torch.SymInt) and expr_of(value).is_Integer
        return int(value) if is_known else value

    body = replace(body, settings=tuple(map(settle, body.settings)))
    whole = [Spec(each.dtype, tuple(map(settle, each.shape))) for each in tensors]
    specs = [Spec(dtype, shape[at < body.batched :]) for at, (dtype, shape) in enumerate(whole)]
    values = [*body.settings, *(size for spec in specs for size in spec.shape)]
    with isolated():
        if any(isinstance(each, torch.SymInt) for each in values):
            return Traced(trace_with(body, whole, tensors[0].fake_mode))  # type: ignore[attr-defined]
        return _trace_for_any_rows(body, tuple(specs))
