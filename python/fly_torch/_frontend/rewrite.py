"""Replaces the parts of an ATen graph that are ours with calls of our kernels."""

import functools
from dataclasses import dataclass

from torch.fx import Graph

from fly_torch import _native
from fly_torch._frontend import nodes, tuning
from fly_torch._frontend.calls import is_kernel_call
from fly_torch._frontend.direct_ops import direct_op_of
from fly_torch._frontend.fusion import fuse
from fly_torch._frontend.indices import check_indices
from fly_torch._frontend.mutations import keep_overwritten_inputs
from fly_torch._frontend.preparation import prepare_graph

# As backend/Fusion/StandAside.cpp says it.
_STOOD_ASIDE = "Inductor computes its chain as well"


@dataclass(frozen=True)
class Fallback:
    """A computing op that Inductor runs."""

    op: str
    reason: str
    source: str

    def __str__(self) -> str:
        return f"{self.op}: {self.reason} ({self.source})"


def rewrite_graph(
    graph: Graph,
    strict: bool,
    tunes: bool = False,
    takes_all: bool = False,
    stands_aside: bool = False,
) -> list[Fallback]:
    """Gives the computing ops that are left. If `strict`, an integer op among them is an error.
    `takes_all` adds the float ops that Inductor would do as well, and `stands_aside` leaves it the
    integer work that it does as well."""
    prepare_graph(graph)
    tune = functools.partial(tuning.scheduled, searches=tunes)
    reasons = fuse(graph, takes_all, tune, stands_aside=stands_aside)
    check_indices(graph, [node for node, reason in reasons.items() if reason == _STOOD_ASIDE])
    keep_overwritten_inputs(graph)

    fallbacks = []
    for node in graph.nodes:
        if not nodes.computes(node) or is_kernel_call(node.target) or direct_op_of(node.target):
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
