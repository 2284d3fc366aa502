"""Keeps the backward pass from reading an input that the forward pass has overwritten.

A backward kernel recomputes from the inputs, where eager would have saved a result, and PyTorch's
partitioner saves an input without asking whether it changes. So such an input is copied first, by a
kernel of ours: Inductor would drop a copy of its own.
"""

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from fly_torch._frontend import nodes
from fly_torch._frontend.calls import is_kernel_call
from fly_torch._frontend.fusion import fuse
from fly_torch._frontend.graph_editor import call_before
from fly_torch._frontend.translate.expr import is_tensor, value_of

aten = torch.ops.aten

_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def _is_tagged_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def _writes(user: Node, node: Node) -> bool:
    schema = getattr(user.target, "_schema", None)
    return any(
        each.alias_info and each.alias_info.is_write and node in tree_leaves(argument)
        for each, argument in zip(schema.arguments if schema else (), user.args, strict=False)
    )


def _overwritten_inputs(graph: Graph) -> list[Node]:
    # An update that the graph only returns is written by its caller.
    returned = graph.output_node().meta.get("desc") or ()
    updated = [each.mutated_input for each in returned if hasattr(each, "mutated_input")]
    return [
        node
        for node in graph.find_nodes(op="placeholder")
        if is_tensor(node)
        and not nodes.is_gradient(node)
        and (
            node.meta.get("desc") in updated
            or any(_writes(user, node) and not _is_tagged_backward(user) for user in node.users)
        )
    ]


class _Passes:
    """When the nodes of a joint graph may run."""

    def __init__(self, graph: Graph) -> None:
        self.backward: set[Node] = set()
        for node in graph.nodes:
            if nodes.is_gradient(node) or not self.backward.isdisjoint(node.all_input_nodes):
                self.backward.add(node)
        self.forward: set[Node] = set()
        output = graph.output_node()
        for node in reversed(graph.nodes):
            is_end = output in node.users or (node.op == "call_function" and node.is_impure())
            if is_end and _is_tagged_backward(node):
                self.backward.add(node)
            elif node not in self.backward and (is_end or self.forward.intersection(node.users)):
                self.forward.add(node)
        self.backward.discard(output)
        self.forward.discard(output)

    def is_run_once(self, node: Node) -> bool:
        """Whether it is a kernel of ours that can be kept out of the backward pass."""
        is_repeated = node.meta.get("recompute") in _RECOMPUTED
        return is_kernel_call(node.target) and node in self.forward and not is_repeated

    def read_late(self, source: Node) -> bool:
        """Whether the backward pass may read an input, or recompute from it, through our doing.
        Pins the kernels that shield it."""
        # With each node goes whether the way to it is ours: it has integers or a kernel.
        pending = [(source, not value_of(source).is_floating_point())]
        seen = set(pending)
        while pending:
            node, is_ours = pending.pop()
            for user in node.users:
                if _writes(user, source) or user.target is aten.sym_size.int:
                    continue
                state = user, is_ours or is_kernel_call(user.target)
                if self.is_run_once(user):
                    user.meta["recompute"] = CheckpointPolicy.MUST_SAVE
                elif user in self.backward and state[1]:
                    return True
                elif user not in self.backward and state not in seen:
                    seen.add(state)
                    pending.append(state)
        return False


def _run_in_kernel(graph: Graph, *steps: Node) -> None:
    """The last step becomes a forward kernel that is never recomputed."""
    for step in steps:
        step.meta |= {"recompute": CheckpointPolicy.MUST_SAVE, "partitioner_tag": "is_forward"}
        step.meta.pop("ac_graph_id", None)
    fuse(graph, takes_all=True, only=steps)


def keep_overwritten_inputs(graph: Graph) -> None:
    if not any(map(nodes.is_gradient, graph.find_nodes(op="placeholder"))):
        return
    overwritten = _overwritten_inputs(graph)
    if not overwritten:
        return
    passes = _Passes(graph)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    copies, ties = [], []
    for source in filter(passes.read_late, overwritten):
        writers = [user for user in source.users if _writes(user, source)]
        readers = [
            user
            for user in source.users
            if user not in writers and user.op != "output" and user.target is not aten.sym_size.int
        ]
        copies.append(call_before(source, aten.clone.default, source))
        first.prepend(copies[-1])
        for reader in readers:
            reader.replace_input_with(source, copies[-1])
        # The partitioner runs in the forward pass only what that pass needs. So the update is made
        # to need the copy.
        if passes.forward.isdisjoint(readers):
            for writer in writers:
                choice = call_before(writer, aten.full.default, [], True, **_like(source))
                update = call_before(writer, aten.copy.default, copies[-1], writer.args[1])
                tie = call_before(writer, aten.where.self, choice, update, copies[-1])
                writer.update_arg(1, tie)
                ties += [choice, update, tie]
    for steps in filter(None, (copies, ties)):
        _run_in_kernel(graph, *steps)


def _like(source: Node) -> dict[str, object]:
    return {"dtype": torch.bool, "device": value_of(source).device}
