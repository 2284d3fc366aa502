"""Writes an ATen graph as a module of the graph dialect. It decides nothing about fusion."""

import contextlib
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from fly_torch._frontend import nodes, opening
from fly_torch._frontend.direct_ops import DirectOp, direct_op_of
from fly_torch._frontend.sizes import UnsupportedError, find_symbols
from fly_torch._frontend.syntax import (
    Scope,
    Syntax,
    Value,
    attributes,
    dtype_name,
    names,
    number,
    quoted,
    types,
)
from fly_torch._frontend.translate import Translator, check_tensor
from fly_torch._frontend.translate.expr import Expr, Operand, is_tensor, require, value_of


class Module:
    """A graph's text. It names each node by its position in `nodes`."""

    def __init__(
        self, graph: Graph, takes_all: bool, strict: bool, only: Collection[Node] | None
    ) -> None:
        """With `only`, every other node is opaque."""
        self.nodes: list[Node] = list(graph.nodes)
        self._opened: dict[Any, opening.Opened] = {}
        # Tracing may settle a symbolic size, which must not happen halfway through the text.
        for node in self.nodes:
            if (op := direct_op_of(node.target)) and only is None:
                with contextlib.suppress(UnsupportedError):
                    self._open(op, node)
        self.sources = find_symbols(graph)
        self.syntax = Syntax(self.sources)
        # Why a node has no translation.
        self.reasons: dict[Node, str] = {}
        self._functions: list[str] = []
        self._callees: dict[Any, str] = {}

        main = _Function(self, {node: position for position, node in enumerate(self.nodes)})
        results = main.write_graph(graph, [], {}, only)
        facts = attributes(
            examples=self.syntax.examples(),
            default_float=quoted(dtype_name(torch.get_default_dtype())),
            takes_all=takes_all,
            strict=strict,
        )
        function = main.text(f"@main attributes{facts}", [], results)
        self.text = "\n".join([*self.syntax.aliases(), *self._functions, function])

    def _open(self, op: DirectOp, node: Node) -> opening.Opened:
        for tensor in (*nodes.tensors_of(node), *map(value_of, opening.tensor_arguments(node))):
            check_tensor(tensor)
        key = opening.signature_of(node)
        if key not in self._opened:
            self._opened[key] = opening.open_op(op, node)
        return self._opened[key]

    def callee(self, op: DirectOp, node: Node, inputs: Sequence[Value], scope: Scope) -> str:
        """The function that a call of a direct op opens into. Like calls share one."""
        opened = self._open(op, node)
        key = id(opened), *scope.items()
        if key not in self._callees:
            function = _Function(self, None)
            arguments = [Value(f"%in{at}", each.type) for at, each in enumerate(inputs)]
            results = function.write_opened(opened, arguments, scope)
            name = self._callees[key] = f"@{nodes.op_name(node)}{len(self._functions)}"
            self._functions.append(function.text(name, arguments, results))
        return self._callees[key]


class _Function:
    """With no `ids` it is a definition, whose nodes the framework does not know."""

    def __init__(self, module: Module, ids: dict[Node, int] | None) -> None:
        self._module, self._syntax, self._ids = module, module.syntax, ids
        self._lines: list[str] = []
        self._names = map("%{}".format, itertools.count())
        self._phases: dict[Any, int] = {nodes.NO_PHASE: 0}

    def text(self, header: str, arguments: Sequence[Value], results: Sequence[Value]) -> str:
        entry = ", ".join(f"{name}: {kind}" for name, kind in arguments)
        end = f"yield {names(results)} : {types(results)}" if results else "yield"
        return "\n".join([f"graph.func {header} {{\n^bb0({entry}):", *self._lines, end, "}"])

    def _add(self, text: str, kind: str, lines: list[str] | None = None) -> Value:
        value = Value(next(self._names), kind)
        (self._lines if lines is None else lines).append(f"{value.name} = {text}")
        return value

    def _id(self, node: Node | None) -> int:
        return self._ids[node] if self._ids and node else 0

    def _location(self, node: Node | None) -> str:
        return f" {self._syntax.location(node)}" if self._ids and node else ""

    def _phase(self, node: Node | None) -> int:
        return self._phases.setdefault(nodes.phase_of(node), len(self._phases)) if node else 0

    def _node(
        self, expr: Expr, layout: str, values: dict[Any, Value], scope: Scope, node: Node | None
    ) -> Value:
        """A `graph.node`. Without an FX node it is a view."""
        lines: list[str] = []
        inside: dict[Expr, Value] = {}
        location = self._location(node)

        def write(operand: Operand) -> Value:
            if isinstance(operand, bool | int | float):
                text, kind = number(operand)
                return self._add(text + location, kind, lines)
            if not isinstance(operand, Expr):
                value = values[operand] if operand in values else self._opaque(operand, {}, scope)
                require(value.type != "none", "a size is not integer arithmetic")
                return value
            if operand not in inside:
                text, kind = self._syntax.operation(operand, [*map(write, operand.args)], scope)
                inside[operand] = self._add(text + location, kind, lines)
            return inside[operand]

        result, needs = write(expr), ""
        if node and self._ids:
            read = set(expr.nodes()) | (set(node.all_input_nodes) - values.keys())
            if unread := [values[each] for each in node.all_input_nodes if each not in read]:
                needs = f" needs({names(unread)} : {types(unread)})"
        facts = attributes(view=not node or nodes.is_view(node), phase=self._phase(node))
        body = "\n".join([*lines, f"yield {result.name} : {result.type}"])
        text = f"node {self._id(node)} {layout}{needs} {{\n{body}\n}}{facts} : {result.type}"
        return self._add(text + location, result.type)

    def _opaque(self, node: Node, values: dict[Any, Value], scope: Scope) -> Value:
        value, layout = value_of(node), ""
        kind = "i64" if isinstance(value, int | torch.SymInt) else "none"
        if isinstance(value, torch.Tensor):
            with contextlib.suppress(UnsupportedError):
                check_tensor(value)
                kind = self._syntax.type(value.dtype, value.shape, scope)
                layout = self._syntax.layout(value)
        inputs = [values[each] for each in node.all_input_nodes if each in values]
        facts = attributes(
            layout=layout,
            input=nodes.is_input(node),
            gradient=nodes.is_gradient(node),
            impure=node.op == "call_function" and node.is_impure(),
            fusible=nodes.is_fusible(node),
        )
        text = f"opaque {self._id(node)}({names(inputs)}){facts}"
        return self._add(f"{text} : ({types(inputs)}) -> {kind}", kind)

    def _call(self, op: DirectOp, node: Node, values: dict[Any, Value], scope: Scope) -> None:
        """Gives values to the node, or to those that pick its results."""
        outputs, arguments = nodes.tensors_of(node), opening.tensor_arguments(node)
        inputs = [values[each] for each in arguments]
        require(all(each.type != "none" for each in inputs), "a size is not integer arithmetic")
        callee = self._module.callee(op, node, inputs, scope)
        name = next(self._names)
        results = [
            Value(f"{name}#{at}", self._syntax.type(each.dtype, each.shape, scope))
            for at, each in enumerate(outputs)
        ]
        picks = {0: node} if is_tensor(node) else {each.args[1]: each for each in node.users}
        ids = [self._id(picks.get(at, node)) for at in range(len(results))]
        layout = f'#graph.layout<device = "{outputs[0].device}">'
        facts = attributes(phase=self._phase(node), fault=quoted(op.fault))
        self._lines.append(
            f"{name}:{len(results)} = call {ids} {layout} {callee}({names(inputs)}){facts} : "
            f"({types(inputs)}) -> ({types(results)}){self._location(node)}"
        )
        values.update({pick: results[at] for at, pick in picks.items()})  # type: ignore[index]

    def write_graph(
        self,
        graph: Graph,
        inputs: Sequence[Value],
        scope: Scope,
        only: Collection[Node] | None = None,
    ) -> list[Value]:
        values: dict[Any, Value] = dict(zip(graph.nodes, inputs, strict=False))
        translator = Translator(graph)
        for node in graph.nodes:
            if node in values or node.op == "output" or (only is None and node in translator.steps):
                continue
            try:
                if node.op == "call_function" and (only is None or node in only):
                    if (op := direct_op_of(node.target)) and _picks_once(node):
                        self._call(op, node, values, scope)
                        continue
                    if is_tensor(node):
                        expr = translator.translate(node)
                        layout = self._syntax.layout(value_of(node))
                        values[node] = self._node(expr, layout, values, scope, node)
                        continue
            except UnsupportedError as error:
                self._module.reasons.setdefault(nodes.origin_of(node), str(error))
            # A definition has an opaque op only if one of its nodes reads it.
            if self._ids:
                values[node] = self._opaque(node, values, scope)
        results = [each for each in tree_leaves(graph.output_node().args) if isinstance(each, Node)]
        return [values.get(each) or self._opaque(each, {}, scope) for each in results]

    def write_opened(
        self, opened: opening.Opened, arguments: Sequence[Value], scope: Scope
    ) -> list[Value]:
        slots = list(arguments)

        def view(each: opening.View) -> Value:
            value, dtype = slots[each.slot], each.tensor.dtype
            for op, shape in (("reshape", each.distinct_shape()), ("convert", each.tensor.shape)):
                if self._syntax.type(dtype, shape, scope) != value.type:
                    source: Any = object()
                    expr, layout = Expr(op, dtype, shape, [source]), '#graph.layout<device = "cpu">'
                    value = self._node(expr, layout, {source: value}, scope, None)
            return value

        for step in opened.steps:
            inputs = [view(each) for each in step.inputs]
            own = opening.scope_of(step, scope)
            slots += self.write_graph(step.traced.module.graph, inputs, own)
        return [view(each) for each in opened.results]


def _picks_once(node: Node) -> bool:
    """Whether an op has one result, or each of its results has at most one node."""
    picks = {each.args[1] for each in node.users if each.target is operator.getitem}
    return is_tensor(node) or len(picks) == len(node.users)
