"""What a subclass's own `forward` finds as `self.weight`."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fly_torch._nn.packed import Packed

_PRODUCTS = (operator.matmul, torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


class StandIn:
    """It tells the weight's type and size, and multiplies and looks up through the packed parts.
    Any other use decodes the weight."""

    __slots__ = ("_is_flipped", "_layer", "dtype")
    ndim, requires_grad = 2, False

    def __init__(self, layer: Packed, dtype: torch.dtype, is_flipped: bool = False) -> None:
        self._layer, self.dtype, self._is_flipped = layer, dtype, is_flipped

    def _decoded(self) -> Tensor:
        weight = self._layer._decode().to(self.dtype)
        return weight.t() if self._is_flipped else weight

    @property
    def shape(self) -> torch.Size:
        n, k = self._layer._shape
        return torch.Size((k, n) if self._is_flipped else (n, k))

    @property
    def device(self) -> torch.device:
        return self._layer._device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def t(self) -> "StandIn":
        return type(self)(self._layer, self.dtype, not self._is_flipped)

    T = mT = property(t)

    def transpose(self, first: int, second: int) -> "StandIn":
        return self if first % 2 == second % 2 else self.t()

    def to(self, *args: Any, **kwargs: Any) -> "StandIn | Tensor":
        given = [*args, *kwargs.values()]
        if len(given) == 1 and isinstance(given[0], torch.dtype):
            return type(self)(self._layer, given[0], self._is_flipped)
        return self._decoded().to(*args, **kwargs)

    def float(self) -> "StandIn | Tensor":
        return self.to(torch.float32)

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._layer._multiply(x, bias)

    def __matmul__(self, other: Tensor) -> Tensor:
        return self._decoded() @ other

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return self._linear(x) if self._is_flipped else x @ self._decoded()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._decoded(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(args[0], Tensor) and isinstance(args[1], StandIn):
            x, weight = args[0], args[1]
            if function is F.linear and not weight._is_flipped:
                return weight._linear(x, *args[2:], **kwargs)
            if function is F.embedding and not weight._is_flipped and not kwargs.get("max_norm"):
                return weight._layer._rows(x, weight.dtype)
            if function in _PRODUCTS and weight._is_flipped and not kwargs:
                return weight._linear(x)
        args, kwargs = tree_map_only(StandIn, lambda each: each._decoded(), (args, kwargs))
        return function(*args, **kwargs)


def _add_operator(name: str) -> None:
    function = getattr(operator, f"__{name}__")
    setattr(StandIn, f"__{name}__", lambda self, *others: function(self._decoded(), *others))
    setattr(StandIn, f"__r{name}__", lambda self, other: function(other, self._decoded()))


for _name in "add sub mul truediv pow neg abs getitem eq ne lt le gt ge".split():  # noqa: SIM905
    _add_operator(_name)
