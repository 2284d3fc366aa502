"""Replaces the regions of an ATen graph with calls of our kernels."""

import functools
import operator
from dataclasses import dataclass

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node

from fly_torch import _native
from fly_torch._frontend import nodes
from fly_torch._frontend.calls import Call, is_kernel_call, returns_list
from fly_torch._frontend.graph_editor import call_before
from fly_torch._frontend.long_reductions import split_if_long
from fly_torch._frontend.partition import Group, Partition
from fly_torch._frontend.preparation import prepare_graph
from fly_torch._frontend.products import PRODUCTS, find_products
from fly_torch._frontend.region import Region, RejectedError, find_symbols, write_region
from fly_torch._frontend.selection import select_nodes
from fly_torch._frontend.sizes import UnsupportedError, evaluate, same_shape
from fly_torch._frontend.translate import Translator
from fly_torch._frontend.translate.expr import Expr, is_tensor, value_of
from fly_torch._frontend.tuning import tuned
from fly_torch._ops import is_direct_op


@dataclass(frozen=True)
class Fallback:
    """A computing op that Inductor runs."""

    op: str
    reason: str
    source: str

    def __str__(self) -> str:
        return f"{self.op}: {self.reason} ({self.source})"


def _translate(graph: Graph, reasons: dict[Node, str]) -> dict[Node, Expr]:
    translator = Translator(graph)
    exprs = {}
    for node in graph.nodes:
        if node.op == "call_function" and is_tensor(node):
            try:
                exprs[node] = translator.translate(node)
            except UnsupportedError as error:
                reasons.setdefault(nodes.origin_of(node), str(error))
    return exprs


def _find_regions(
    graph: Graph, reasons: dict[Node, str], takes_all: bool
) -> list[tuple[Group, Region]]:
    def select(exprs: dict[Node, Expr]) -> dict[Node, Expr]:
        return exprs if takes_all else select_nodes(graph, exprs)

    exprs = _translate(graph, reasons)
    if sum(split_if_long(*taken) for taken in select(exprs).items()):
        graph.eliminate_dead_code()
        exprs = _translate(graph, reasons)
    sources = find_symbols(graph)
    while True:
        regions = []
        groups = Partition(graph, select(exprs)).groups
        for group in groups:
            try:
                regions.append((group, write_region(group, sources)))
            except RejectedError as error:
                if error.eager_refuses:
                    raise RuntimeError(f"{error}\n  {nodes.source_line(error.node)}") from None
                reasons[nodes.origin_of(error.node)] = str(error)
                exprs.pop(error.node, None)
        if len(regions) == len(groups):
            return regions


def _find_product_regions(
    graph: Graph, reasons: dict[Node, str], tunes: bool
) -> list[tuple[Group, Region]]:
    if not any(node.target in PRODUCTS for node in graph.nodes):
        return []
    regions = []
    sources = find_symbols(graph)
    for product in find_products(graph, _translate(graph, {}), reasons):
        try:
            group = tuned(product, sources) if tunes else product.with_schedule()
            regions.append((group, write_region(group, sources)))
        except RejectedError as error:
            reasons[product.node] = f"its decode is not one kernel: {error}"
    return regions


def _insert_kernel(group: Group, region: Region, stored: dict[Node, Node]) -> None:
    call = functools.partial(call_before, group.roots[0])
    numbers = [
        node if dim is None else call(torch.ops.aten.sym_size.int, stored.get(node, node), dim)
        for node, dim in region.symbols
    ]
    tensors = [stored.get(tensor, tensor) for tensor in region.tensors]
    op, args = Call(region.description, tensors, numbers + region.integers).pack()
    kernel = call(op, *args)
    for position, root in enumerate(group.roots):
        result = call(operator.getitem, kernel, position) if returns_list(op) else kernel
        if not same_shape(value_of(root).shape, value_of(result).shape):
            shape = [evaluate(size, numbers, combine=call) for size in region.shapes[position]]
            result = call(torch.ops.aten.view.default, result, shape)
        stored[root] = result


def _replace(graph: Graph, regions: list[tuple[Group, Region]]) -> None:
    stored: dict[Node, Node] = {}
    for group, region in regions:
        if _native.logging_enabled():
            lines = "".join(f"\n  {node.format_node()}" for node in sorted(group.nodes))
            _native.log(f"region for {', '.join(map(str, group.roots))}:{lines}")
        _insert_kernel(group, region, stored)
    for root, result in stored.items():
        root.replace_all_uses_with(result)
    if stored:
        stable_topological_sort(graph)
        graph.eliminate_dead_code()


def rewrite_graph(
    graph: Graph, strict: bool, tunes: bool = False, takes_all: bool = False
) -> list[Fallback]:
    """Gives the computing ops that are left. If `strict`, an integer op among them is an error.
    `takes_all` adds the float ops that Inductor would do as well."""
    reasons: dict[Node, str] = {}
    prepare_graph(graph)
    # Products go first, so that the rest sees only the decodes that something else needs.
    _replace(graph, _find_product_regions(graph, reasons, tunes))
    _replace(graph, _find_regions(graph, reasons, takes_all))
    graph.eliminate_dead_code()

    fallbacks = []
    for node in graph.nodes:
        if not nodes.computes(node) or is_kernel_call(node.target) or is_direct_op(node.target):
            continue
        reason = reasons.get(node, "it is floating-point work that no integer region needs")
        fallbacks.append(Fallback(str(node.target), reason, nodes.source_line(node)))
        _native.log(f"left to Inductor: {fallbacks[-1]}")
        if strict and nodes.is_integer_op(node):
            raise RuntimeError(
                f"strict: {node.target} would be left to Inductor, because {reason}\n"
                f"  {nodes.source_line(node)}"
            )
    return fallbacks
