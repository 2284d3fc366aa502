"""Chooses the nodes of a graph that our kernels compute."""

import torch
from torch.fx import Graph, Node

from fly_torch._frontend.nodes import is_plain_float, is_view
from fly_torch._frontend.translate.expr import Expr, is_tensor, value_of


def operands_of(expr: Expr) -> list[Node]:
    return [node for node in expr.nodes() if is_tensor(node)]


def _packed_ops_and_followers(graph: Graph, exprs: dict[Node, Expr]) -> set[Node]:
    """Every op on integers, bools or packed floats, and the float ops that carry on from such data
    until they need something that Inductor computes from it. That keeps a residual stream out."""
    taken: set[Node] = set()
    decoded: set[Node] = set()
    from_inputs: set[Node] = set()
    # How often the data has come back from Inductor on its way to a node.
    round_trips: dict[Node, int] = {}
    for node in graph.nodes:
        operands = operands_of(exprs[node]) if node in exprs else node.all_input_nodes
        if node.op == "placeholder" or any(
            map(from_inputs.__contains__, filter(is_tensor, operands))
        ):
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

    return taken


def _add_feeding_ops(graph: Graph, exprs: dict[Node, Expr], taken: set[Node]) -> None:
    """Adds the float ops that feed taken ones, if nothing of Inductor's needs their results."""
    readers: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    enclosed: set[Node] = set()
    feeding: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in exprs and readers[node]:
            if node in taken or all(
                each in enclosed or each.op == "output" for each in readers[node]
            ):
                enclosed.add(node)
            is_free = is_view(node) or not operands_of(exprs[node])
            if (
                node not in taken
                and (is_free or node in enclosed)
                and taken.intersection(readers[node])
            ):
                taken.add(node)
                if node in enclosed and not is_free:
                    feeding.add(node)
        if readers[node] or node.is_impure():
            for operand in operands_of(exprs[node]) if node in exprs else node.all_input_nodes:
                readers[operand].append(node)
    # A quantiser's scale goes on to be an output as well.
    for node, expr in exprs.items():
        if node in enclosed and node not in taken and feeding.intersection(operands_of(expr)):
            taken.add(node)
            feeding.add(node)


def select_nodes(graph: Graph, exprs: dict[Node, Expr]) -> dict[Node, Expr]:
    """Chooses among the nodes that have a translation."""
    taken = _packed_ops_and_followers(graph, exprs)
    _add_feeding_ops(graph, exprs, taken)
    return {node: expr for node, expr in exprs.items() if node in taken}
