"""Calls of kernels that write some of their tensors in place.

A traced graph must be functional. So such a call stands in PyTorch's wrapper, which gives updated
copies of the targets, and which Inductor turns back into the call itself where no copy is needed.
"""

import operator
from typing import Any, cast

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._pytree import tree_leaves

from fly_torch._frontend import nodes
from fly_torch._frontend.calls import Call, RunKernel
from fly_torch._frontend.graph_editor import call_before
from fly_torch._frontend.sizes import UnsupportedError, known_equal
from fly_torch._frontend.translate.expr import shape_of
from fly_torch._frontend.translate.movement import WRITABLE, written_shape

aten = torch.ops.aten


def _behind_whole_slices(node: Node, op: object, position: int) -> Node:
    """With symbolic sizes `cache[:, :, at] = new` slices what it writes, and puts that back."""
    while node.target is op:
        inner = cast(Node, node.args[position])
        if not all(map(known_equal, shape_of(node), shape_of(inner))):
            break
        node = inner
    return node


def _values_fit(base: Node, indices: list[Any], values: Node, *_: object) -> bool:
    """Tracing does not ask this of an indexed write. Asking makes equal sizes one symbol."""
    try:
        given, wanted = shape_of(values), written_shape(base, indices)
    except UnsupportedError:
        return False
    pairs = zip(reversed(given), reversed(wanted), strict=False)
    return len(given) <= len(wanted) and all(
        known_equal(size, 1) or guard_or_false(size == other) for size, other in pairs
    )


def mark_writable(graph: Graph) -> None:
    """Finds the arguments that only an indexed write reads, whose result then overwrites them."""
    # A backward pass may run the write again.
    if any(map(nodes.is_gradient, graph.find_nodes(op="placeholder"))):
        return
    bases = []
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        base, result = copy.all_input_nodes[0], copy.all_input_nodes[-1]
        put = _behind_whole_slices(result, aten.slice_scatter.default, 1)
        if base.op != "placeholder" or put.target is not aten.index_put.default:
            continue
        if _behind_whole_slices(put.all_input_nodes[0], aten.slice.Tensor, 0) is base:
            put.update_arg(0, base)
            result.replace_all_uses_with(put)
            bases.append((base, put, copy))
    graph.eliminate_dead_code()
    for base, put, copy in bases:
        readers = {each for each in base.users if each.target is not aten.sym_size.int}
        base.meta[WRITABLE] = (
            readers == {put, copy}
            and tree_leaves(put.args).count(base) == 1
            and _values_fit(*put.args)  # type: ignore[arg-type]
        )


def insert_update(place: Node, call: Call) -> tuple[list[Node], list[Node]]:
    """Gives the new tensors, and the updated targets."""
    op, (description, tensors, targets, numbers) = call.pack()
    wrapped = call_before(
        place,
        auto_functionalized_v2,
        op,
        description=description,
        tensors=tensors,
        numbers=numbers,
        _targets_length=len(targets),
        **{f"_targets_{at}_base_index": at for at in range(len(targets))},
        _all_bases=targets,
    )
    # An op with no result still takes a place, for its None.
    count = len(call.interface.outputs)
    picks = range(count), range(max(count, 1), max(count, 1) + len(targets))
    new, updated = (
        [call_before(place, operator.getitem, wrapped, at) for at in each] for each in picks
    )
    return new, updated


def is_update(node: Node) -> bool:
    return node.target is auto_functionalized_v2 and str(node.args[0]).startswith("fly._update")


def run_update(run_kernel: RunKernel, _op: object, **arguments: Any) -> tuple[Any, ...]:
    """Does what the wrapper would, with a say in how the kernel runs."""
    targets: list[torch.Tensor] = [each.clone() for each in arguments["_all_bases"]]
    tensors = [*arguments["tensors"], *targets]
    outputs: list[Any] = run_kernel(Call(arguments["description"], tensors, arguments["numbers"]))
    return *(outputs or [None]), *targets
