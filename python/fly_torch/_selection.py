"""Chooses the nodes of a graph that our kernels compute."""

import torch
from torch.fx import Graph, Node

from fly_torch._nodes import is_generator, is_plain_float, is_view
from fly_torch._translate.expr import Expr, is_tensor, value_of


def operands_of(expr: Expr) -> list[Node]:
    return [node for node in expr.nodes() if is_tensor(node)]


def select_nodes(graph: Graph, exprs: dict[Node, Expr]) -> dict[Node, Expr]:
    """Takes, of the nodes that have a translation:

    - every op on integers, bools or packed floats;
    - the float ops that carry on from such data, until they need something that Inductor computes
      from it, which keeps a model's residual stream out;
    - the float ops that serve only taken ones, such as the scaling in a quantiser.
    """
    taken: set[Node] = set()
    decoded: set[Node] = set()
    from_inputs: set[Node] = set()
    # How often the data has come back from Inductor on its way to a node.
    round_trips: dict[Node, int] = {}
    for node in graph.nodes:
        operands = operands_of(exprs[node]) if node in exprs else node.all_input_nodes
        if node.op == "placeholder" or any(map(from_inputs.__contains__, filter(is_tensor, operands))):
            from_inputs.add(node)
        trips = max((round_trips[operand] for operand in operands), default=0)
        if node in exprs:
            packed = [each for each in (node, *operands) if not is_plain_float(each)]
            if any(each in decoded and round_trips[each] == trips for each in operands) or any(
                each in from_inputs and value_of(each).dtype != torch.bool for each in packed
            ):
                decoded.add(node)
            if packed or node in decoded:
                taken.add(node)
        leaves = node not in taken and any(operand in taken for operand in operands)
        round_trips[node] = trips + leaves

    readers: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    for node in reversed(graph.nodes):
        if node in exprs and node not in taken and readers[node]:
            is_free = is_view(node) or is_generator(node) or node not in from_inputs
            if (any if is_free else all)(reader in taken for reader in readers[node]):
                taken.add(node)
        if node in taken or readers[node] or node.is_impure():
            for operand in operands_of(exprs[node]) if node in taken else node.all_input_nodes:
                readers[operand].append(node)
    return {node: expr for node, expr in exprs.items() if node in taken}
