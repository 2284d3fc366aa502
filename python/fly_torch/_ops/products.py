"""The ops that multiply by a packed weight, in one form."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fly_torch._ops.checks import Shape

ops = torch.ops.fly


class Product(NamedTuple):
    x: Tensor
    parts: Sequence[Tensor]
    format: str
    ids: Tensor | None
    bias: Tensor | None = None
    shape: Shape = None
    transposed: bool = False

    def run(self) -> Tensor:
        x, parts, format, ids, bias, shape, transposed = self
        if transposed:
            result: Tensor = ops._transposed_linear.default(x, parts, format, ids, shape)
        elif ids is None:
            result = ops.linear.default(x, parts, format, bias, shape)
        else:
            result = ops.moe_linear.default(x, parts, format, ids, bias, shape)
        return result


def _linear(
    x: Tensor, parts: Sequence[Tensor], format: str, bias: Tensor | None = None, shape: Shape = None
) -> Product:
    return Product(x, parts, format, None, bias, shape)


def _transposed_linear(
    x: Tensor, parts: Sequence[Tensor], format: str, ids: Tensor | None, shape: Shape
) -> Product:
    return Product(x, parts, format, ids, None, shape, transposed=True)


# Each takes its op's arguments.
PRODUCTS: dict[str, Callable[..., Product]] = {
    "linear": _linear,
    "_forward_linear": _linear,
    "moe_linear": Product,
    "_transposed_linear": _transposed_linear,
}
