"""Finds the matrix products whose weights are decoded, and what fuses with each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from fly_torch._frontend.nodes import is_plain_float
from fly_torch._frontend.partition import Group, Partition
from fly_torch._frontend.selection import operands_of, select_nodes
from fly_torch._frontend.sizes import example_of, known_equal, memory_order, same_shape
from fly_torch._frontend.translate.expr import Expr, dtype_of, shape_of, value_of

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Integers with fewer bits than this for each weight only choose weights, as token ids do.
_LEAST_BITS = 0.25


@dataclass(frozen=True)
class Product:
    node: Node
    # The matrices, and then any bias.
    operands: list[Node]
    weight_side: int
    # All but the product's own expression.
    group: Group

    def example_batch(self) -> int:
        """As the compiler rounds it."""
        return (
            1 << (max(example_of(shape_of(self.node)[-1 - self.weight_side]), 1) - 1).bit_length()
        )

    def with_schedule(self, batch: int = 0, variant: int = 0) -> Group:
        """The options are those of `ProductOptions` in backend/Import/Region.h."""
        order = memory_order(value_of(self.operands[self.weight_side]))
        options = [self.weight_side, batch, variant, *order]
        expr = Expr("product", dtype_of(self.node), shape_of(self.node), self.operands, options)
        return Group(self.group.roots, self.group.nodes | {self.node: expr}, like=self.node)


def _distinct_elements(node: Node) -> int:
    value = value_of(node)
    pairs = zip(value.shape, value.stride(), strict=True)
    return math.prod(example_of(size) for size, stride in pairs if example_of(stride))


def _is_packed(weight: Node, decode: Group) -> bool:
    packed = [each for each in decode.inputs if not is_plain_float(each)]
    bits = sum(_distinct_elements(each) * dtype_of(each).itemsize * 8 for each in packed)
    return bits >= _LEAST_BITS * _distinct_elements(weight) > 0


def _keeps_outputs_apart(last: Node, user: Node, expr: Expr) -> bool:
    """Whether an op is a cast, a bias, a scale for each channel, or a view of the leading sizes."""
    if not value_of(user).is_contiguous() or not is_plain_float(user):
        return False
    if expr.op == "reshape":
        return same_shape(shape_of(user)[-1:], shape_of(last)[-1:])
    others = [each for each in operands_of(expr) if each is not last]
    return (
        expr.op in ("convert", "add", "sub", "mul")
        and same_shape(shape_of(user), shape_of(last))
        and all(known_equal(size, 1) for each in others for size in shape_of(each)[:-1])
    )


def _epilogue(product: Node, exprs: dict[Node, Expr]) -> list[Node]:
    chain = [product]
    while len(chain[-1].users) == 1:
        (user,) = chain[-1].users
        if user not in exprs or not _keeps_outputs_apart(chain[-1], user, exprs[user]):
            break
        chain.append(user)
    while chain[-1] is not product and exprs[chain[-1]].op == "reshape":
        chain.pop()
    return chain[1:]


def find_products(
    graph: Graph, exprs: dict[Node, Expr], reasons: dict[Node, str]
) -> Iterator[Product]:
    """Records why the others are not ours."""
    taken = select_nodes(graph, exprs)
    partition = Partition(graph, taken)
    claimed: set[Node] = set()
    for node in graph.nodes:
        if node.target not in PRODUCTS:
            continue
        operands: list[Node] = [*node.args[-2:], *node.args[:-2]]
        decodes = {
            side: partition.group_of(operands[side]) for side in (1, 0) if operands[side] in taken
        }
        side = next(
            (side for side, each in decodes.items() if _is_packed(operands[side], each)), None
        )
        if side is None:
            reasons[node] = "neither matrix is decoded from packed data"
        elif any(dtype_of(each) not in _DTYPES for each in (node, *operands)):
            reasons[node] = "only float16, bfloat16 and float32 products are fused"
        elif any(value != 1 for value in node.kwargs.values()):
            reasons[node] = "it has an `alpha` or a `beta`"
        elif any(each in decodes[side].nodes for each in (operands[1 - side], *operands[2:])):
            reasons[node] = "its activations or its bias are part of the decode"
        else:
            chain = _epilogue(node, exprs)
            # Two products may flow into one sum.
            chain = chain if claimed.isdisjoint(chain) else []
            claimed.update(chain)
            nodes = decodes[side].nodes | {each: exprs[each] for each in chain}
            yield Product(node, operands, side, Group([(node, *chain)[-1]], nodes))
