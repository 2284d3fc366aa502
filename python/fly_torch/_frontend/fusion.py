"""Has the compiler divide a graph into kernels (backend/Fusion), and puts calls of them in it."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fly_torch import _C, _native
from fly_torch._frontend import nodes
from fly_torch._frontend.calls import Call, returns_list
from fly_torch._frontend.graph_editor import call_before, restore_order
from fly_torch._frontend.sizes import evaluate
from fly_torch._frontend.updates import insert_update
from fly_torch._frontend.writer import Module

aten = torch.ops.aten

# Gives the same call, perhaps with another schedule.
Tune = Callable[[Call], Call]


class _Inserter:
    def __init__(self, module: Module, tune: Tune) -> None:
        self._module, self._tune = module, tune
        self._symbols = list(module.syntax.symbols)
        self._results: list[list[Node]] = []
        self.replacements: dict[Node, Node] = {}

    def insert(self, step: _C.FusedStep) -> None:
        known = self._module.nodes
        place = known[step.ids[0]]
        inputs = [
            known[at] if origin < 0 else self._results[origin][at] for origin, at in step.inputs
        ]
        if step.description:
            results = self._launch(step, place, inputs)
        else:
            symbol, call = (functools.partial(each, place) for each in (self._symbol, call_before))
            shape = [evaluate(size, symbol, call) for size in step.shape]
            # Only a kernel's result is sure to be contiguous.
            op = aten.reshape.default if step.inputs[0][0] < 0 else aten.view.default
            results = [call_before(place, op, inputs[0], shape)]
        self._results.append(results)
        pairs = zip(step.replaces, results, strict=True)
        self.replacements |= {
            known[replaced]: result for replaced, result in pairs if replaced >= 0
        }

    def _launch(self, step: _C.FusedStep, place: Node, inputs: list[Node]) -> list[Node]:
        sources = [self._module.nodes[each] for each in step.sources]
        if _native.logging_enabled():
            roots = ", ".join(str(self._module.nodes[each]) for each in step.ids)
            lines = "".join(f"\n  {each.format_node()}" for each in sources)
            _native.log(f"region for {roots} ({nodes.source_line(place)}):{lines}")
        tensors = [each for each in inputs if nodes.tensors_of(each)]
        sizes = [self._symbol(place, each) for each in step.symbols]
        call = self._tune(Call(step.description, tensors, [*sizes, *inputs[len(tensors) :]]))
        if step.targets:
            new, updated = map(iter, insert_update(place, call))
            return [next(updated if at in step.targets else new) for at in range(len(step.ids))]
        op, args = call.pack()
        kernel = call_before(place, op, *args)
        picks = range(len(step.ids)) if returns_list(op) else []
        results = [call_before(place, operator.getitem, kernel, each) for each in picks] or [kernel]
        # A policy that saves an op means that it is not run again, wherever in a kernel it is. A
        # product is ours to decode for, so only its own policy counts.
        if not call.interface.has_product and "recompute" in kernel.meta:
            for source in sources:
                if source.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
                    for each in (kernel, *results):
                        each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return results

    def _symbol(self, place: Node, position: int) -> Any:
        def traced(symbol: Any) -> Node:
            node, dim = self._module.sources[symbol]
            return node if dim is None else call_before(place, aten.sym_size.int, node, dim)

        return evaluate(self._symbols[position], traced, functools.partial(call_before, place))


def fuse(
    graph: Graph,
    takes_all: bool = False,
    tune: Tune = lambda call: call,
    only: Collection[Node] | None = None,
    stands_aside: bool = False,
) -> dict[Node, str]:
    """Gives the reasons why ops were refused. `takes_all` adds the float ops that Inductor would do
    as well, and `only` leaves all other nodes alone."""
    module = Module(graph, takes_all, not stands_aside, only)
    fused = _C.fuse(module.text)
    inserter = _Inserter(module, tune)
    for step in fused.steps:
        inserter.insert(step)
    for node, result in inserter.replacements.items():
        node.replace_all_uses_with(result)
    if fused.steps:
        restore_order(graph)
        graph.eliminate_dead_code()
    refused = {nodes.origin_of(module.nodes[at]): reason for at, reason in fused.reasons.items()}
    return module.reasons | refused
