"""The ops that multiply by a packed weight, in one form."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fly_torch._ops.activations import split_parts
from fly_torch._ops.checks import Shape

ops = torch.ops.fly


class Product(NamedTuple):
    x: Tensor
    parts: Sequence[Tensor]
    format: str
    ids: Tensor | None
    bias: Tensor | None = None
    shape: Shape = None
    activations: str | None = None
    transposed: bool = False

    @property
    def weight_parts(self) -> Sequence[Tensor]:
        return split_parts(self.parts, self.activations)[0]

    def run(self) -> Tensor:
        x, parts, format, ids, bias, shape, activations, transposed = self
        if transposed:
            result: Tensor = ops._transposed_linear.default(x, parts, format, ids, shape)
        elif ids is None:
            result = ops.linear.default(x, parts, format, bias, shape, activations)
        else:
            result = ops.moe_linear.default(x, parts, format, ids, bias, shape, activations)
        return result


def _linear(x: Tensor, parts: Sequence[Tensor], format: str, *optional: Any) -> Product:
    return Product(x, parts, format, None, *optional)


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
