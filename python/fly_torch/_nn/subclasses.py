"""Classes that are both a packed layer and the model's own class, whose methods they keep."""

import contextvars
import functools
from typing import Any

import torch
from torch import nn

from fly_torch._nn.layers import PackedEmbedding, PackedLinear
from fly_torch._nn.packed import Packed
from fly_torch._nn.stand_in import StandIn

# The layers whose own `forward` is running.
_running: contextvars.ContextVar[tuple[nn.Module, ...]] = contextvars.ContextVar("", default=())


class Mixed(nn.Module):
    _classes: tuple[type[nn.Module], type[nn.Module]]

    def _dense_class(self) -> type[nn.Module]:
        return self._classes[1]

    def __reduce_ex__(self, _protocol: Any) -> Any:
        """A class that is made at run time has no name to be found by."""
        return new_mixed, self._classes, self.__getstate__()


class _OwnForward(Packed):
    @property
    def weight(self) -> Any:
        if torch.compiler.is_dynamo_compiling() or self in _running.get():
            return StandIn(self, self._dtype)
        return self._decode()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._dense_class().forward
        if torch.compiler.is_dynamo_compiling():
            return forward(self, *args, **kwargs)
        token = _running.set((*_running.get(), self))
        try:
            return forward(self, *args, **kwargs)
        finally:
            _running.reset(token)


@functools.cache
def mixed_class(packed: type[nn.Module], dense: type[nn.Module]) -> type[nn.Module]:
    plain: Any = {PackedLinear: nn.Linear, PackedEmbedding: nn.Embedding}.get(packed)
    own = [_OwnForward] if plain and dense.forward is not plain.forward else []
    fields = {"__module__": dense.__module__, "_classes": (packed, dense)}
    return type(f"Packed{dense.__name__}", (Mixed, *own, packed, dense), fields)


def new_mixed(packed: type[nn.Module], dense: type[nn.Module]) -> nn.Module:
    """Pickles name this."""
    return object.__new__(mixed_class(packed, dense))  # type: ignore[arg-type]
