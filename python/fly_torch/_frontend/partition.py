"""Divides the taken nodes of a graph into kernels.

A kernel stores its roots and recomputes whatever lies between them and its inputs. A node's stage
counts the tensors that must be stored on the way to it, so the roots of one stage never wait for
one another and can share a kernel.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fly_torch._frontend.nodes import is_generator, is_view, origin_of
from fly_torch._frontend.selection import operands_of
from fly_torch._frontend.sizes import is_dense, known_equal, memory_order, same_shape
from fly_torch._frontend.translate.expr import MOVEMENTS, REDUCTIONS, Expr, value_of

MAX_KERNEL_OPS = 5000
# A node that is needed at more indices than this is stored, or nested joins would double the work
# at every level.
_MAX_EVALUATIONS = 64
_MAX_OUTPUTS = 32


@dataclass
class Group:
    """The nodes of one kernel."""

    roots: list[Node]
    nodes: dict[Node, Expr]
    inputs: set[Node] = field(default_factory=set)
    # The node whose shape the kernel gives its outputs, if not the first root.
    like: Node | None = None


class Partition:
    def __init__(self, graph: Graph, taken: dict[Node, Expr]) -> None:
        self._graph = graph
        self._taken = taken
        self._operands = {node: operands_of(expr) for node, expr in taken.items()}
        self._ops = {node: {part.op for part in expr.parts()} for node, expr in taken.items()}
        # The edges, from an operand to its reader, that go through memory.
        self._cuts: set[tuple[Node, Node]] = set()
        self._cut_devices_and_reductions()
        self._cut_large_regions(self._cut_repeated_work())
        self._stages = self._count_stages()
        self._roots = dict.fromkeys(self._find_roots())
        self.groups = self._group_roots()

    def _inlined(self, node: Node) -> list[Node]:
        return [
            operand
            for operand in self._operands[node]
            if operand in self._taken and (operand, node) not in self._cuts
        ]

    def _cut_devices_and_reductions(self) -> None:
        """A reduction's result is stored before anything reads it more than once."""
        reduced: set[Node] = set()
        for node in self._taken:
            value, reduces = value_of(node), self._ops[node] & REDUCTIONS
            for operand in self._inlined(node):
                source = value_of(operand)
                if source.device != value.device:
                    self._cuts.add((operand, node))
                elif operand in reduced:
                    if reduces or not statically_known_true(value.numel() <= source.numel()):
                        self._cuts.add((operand, node))
                    else:
                        reduced.add(node)
            if reduces:
                reduced.add(node)

    def _cut_repeated_work(self) -> dict[Node, int]:
        """Gives an upper bound on how often one element of a kernel evaluates each node."""
        paths: dict[Node, set[int]] = defaultdict(set)
        readers: dict[Node, list[Node]] = defaultdict(list)
        for node in reversed(self._taken):
            if len(paths[node]) > _MAX_EVALUATIONS and not is_view(node) and self._operands[node]:
                self._cuts.update((node, reader) for reader in readers[node])
                paths[node].clear()
            own = paths[node] = paths[node] or {0}
            parts = list(self._taken[node].parts())
            moves = self._ops[node] & MOVEMENTS
            for operand in self._inlined(node):
                readers[operand].append(node)
                uses = sum(arg is operand for part in parts for arg in part.args) if moves else 0
                moved = {hash((path, node.name, use)) for path in own for use in range(uses)}
                paths[operand] |= moved or own
        return {node: len(each) for node, each in paths.items()}

    def _cut_large_regions(self, evaluations: dict[Node, int]) -> None:
        """Cuts each connected set of nodes, in graph order, into pieces of bounded size."""
        parents = {node: node for node in self._taken}

        def component(node: Node) -> Node:
            while parents[node] is not node:
                parents[node] = parents[parents[node]]
                node = parents[node]
            return node

        for node in self._taken:
            for operand in self._inlined(node):
                if self._operands[operand]:
                    parents[component(node)] = component(operand)
        totals: dict[Node, int] = defaultdict(int)
        pieces: dict[Node, int] = {}
        for node in self._taken:
            pieces[node] = totals[component(node)] // MAX_KERNEL_OPS
            totals[component(node)] += 0 if is_view(node) else evaluations[node]
            for operand in self._inlined(node):
                if self._operands[operand] and pieces[operand] != pieces[node]:
                    self._cuts.add((operand, node))

    def _count_stages(self) -> dict[Node, tuple[int, bool]]:
        """Beside its stage, whether a node reads a gradient, which the forward pass lacks."""
        stages: dict[Node, tuple[int, bool]] = {}
        for node in self._graph.nodes:
            inlined = self._inlined(node) if node in self._taken else []
            operands = self._taken[node].nodes() if node in self._taken else node.all_input_nodes
            stage = max(
                (
                    stages[each][0] + (each in self._taken and each not in inlined)
                    for each in operands
                ),
                default=0,
            )
            is_gradient = node.op == "placeholder" and str(node.target).startswith("tangents")
            stages[node] = stage, is_gradient or any(stages[each][1] for each in operands)
        return stages

    def _can_store(self, node: Node) -> bool:
        """A view is stored only in place of a new tensor that nothing else can see."""
        base = node
        while is_view(base):
            source = origin_of(base).all_input_nodes[0]
            if origin_of(base) is not base or source not in self._inlined(base):
                return False
            if len(source.users) > 1:
                return False
            base = source
        if base is node:
            return not is_generator(node)
        view, whole = value_of(node), value_of(base)
        sizes = (view.numel() * view.element_size(), whole.numel() * whole.element_size())
        return not is_generator(base) and known_equal(*sizes) and is_dense(view)

    def _find_roots(self) -> list[Node]:
        roots: list[Node] = []
        stored: set[Node] = set()
        computed: set[Node] = set()
        for node in reversed(self._graph.nodes):
            if node in stored and node in self._taken and self._can_store(node):
                roots.append(node)
                computed.add(node)
            elif node in stored or node.is_impure():
                stored.update(node.all_input_nodes)
            if node in computed:
                inlined = self._inlined(node)
                computed.update(inlined)
                stored.update(each for each in self._taken[node].nodes() if each not in inlined)
        return roots[::-1]

    def group_of(self, root: Node) -> Group:
        """What a kernel would compute on the way to a taken node."""
        group, roots = Group([root], {}), self._roots
        pending = [root]
        while pending:
            node = pending.pop()
            if node in group.nodes:
                continue
            group.nodes[node] = self._taken[node]
            inlined = self._inlined(node)
            for operand in self._operands[node]:
                is_ready = operand in roots and self._stages[operand] < self._stages[root]
                # A view of a stored tensor is free to recompute, even across a cut.
                is_same_device = value_of(operand).device == value_of(node).device
                is_free = operand in self._taken and operand not in roots and is_same_device
                if not is_ready and (operand in inlined or is_free):
                    pending.append(operand)
                else:
                    group.inputs.add(operand)
        return group

    def _can_share(self, group: Group, other: Group) -> bool:
        first, second = value_of(group.roots[0]), value_of(other.roots[0])
        is_reshape = known_equal(first.numel(), second.numel()) and all(
            memory_order(each) == list(range(each.ndim)) for each in (first, second)
        )
        return (
            len(group.roots) < _MAX_OUTPUTS
            and first.device == second.device
            and (is_reshape or same_shape(first.shape, second.shape))
            and not (
                group.inputs.isdisjoint(other.inputs) and group.nodes.keys().isdisjoint(other.nodes)
            )
            and len(group.nodes.keys() | other.nodes.keys()) <= MAX_KERNEL_OPS
        )

    def _group_roots(self) -> list[Group]:
        by_stage: dict[tuple[int, bool], list[Group]] = defaultdict(list)
        for root in self._roots:
            own, groups = self.group_of(root), by_stage[self._stages[root]]
            shared = next((group for group in groups if self._can_share(group, own)), None)
            if shared is None:
                groups.append(own)
            else:
                shared.roots.append(root)
                shared.nodes.update(own.nodes)
                shared.inputs.update(own.inputs)
        return [group for stage in sorted(by_stage) for group in by_stage[stage]]
