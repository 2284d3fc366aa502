"""The ops under `torch.vmap`. A batch of activations is more rows, and a batch of weights is
experts, so either is one call. Only weights that do not stack take a call each."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fly_torch._formats import find_format
from fly_torch._frontend.dispatch import never_traced
from fly_torch._ops.checks import CHECKS, Shape, weight_shape
from fly_torch._ops.products import PRODUCTS

ops = torch.ops.fly


class _Batch:
    """The arguments of one call. Every batched tensor has its batch first."""

    def __init__(self, name: str, size: int, dims: Any, args: Any) -> None:
        self.name, self.size = name, size
        self._batched: set[int] = set()
        self.args = tree_map(self._take, args, dims)
        # A batch's dimension must not make up for one that the caller left out.
        self._example = CHECKS[name](*self._map(lambda each: each.new_empty(each.shape[1:])))

    def _take(self, value: Any, dim: int | None) -> Any:
        if dim is not None:
            value = value.movedim(dim, 0)
            self._batched.add(id(value))
        return value

    def _map(self, function: Callable[[Tensor], Tensor]) -> Any:
        return tree_map(lambda each: function(each) if self.has(each) else each, self.args)

    def has(self, *values: object) -> bool:
        return any(id(each) in self._batched for each in values)

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.has(tensor) else tensor.expand(self.size, *tensor.shape)

    def one_by_one(self) -> Any:
        if self.size == 0:
            return tree_map(lambda each: each.new_empty(0, *each.shape), self._example)
        op = getattr(ops, self.name).default
        results = [op(*self._map(lambda each, at=at: each[at])) for at in range(self.size)]  # type: ignore[misc]
        return tree_map(lambda *same: torch.stack(same), *results)

    def stacked(
        self, parts: Sequence[Tensor], format: str, shape: Shape
    ) -> tuple[list[Tensor], Shape] | None:
        """The parts and the shape of all weights as one, if the format takes that."""
        if self.size == 0 or not find_format(format).stacks:
            return None
        one = weight_shape([each[0] if self.has(each) else each for each in parts], format, shape)
        whole = [self.of(each) for each in parts], None if shape is None else (self.size, *shape)
        with contextlib.suppress(ValueError):
            if weight_shape(whole[0], format, whole[1]) == (self.size, *one):
                return whole
        return None


def _product(batch: _Batch) -> Any:
    call = PRODUCTS[batch.name](*batch.args)
    x, ids, bias = call.x, call.ids, call.bias
    if batch.has(*call.parts):
        may_stack = ids is None and len(call.weight_parts) == len(call.parts)
        stacked = batch.stacked(call.parts, call.format, call.shape) if may_stack else None
        if stacked is None:
            return batch.one_by_one()
        x, bias = batch.of(x), None if bias is None else batch.of(bias)
        tiles = x.flatten(1, -2) if x.ndim > 2 else x[:, None]
        ids = torch.arange(batch.size, device=x.device)
        call = call._replace(x=tiles, parts=stacked[0], ids=ids, bias=bias, shape=stacked[1])
        result = call.run()
        return result.view(*x.shape[:-1], result.shape[-1])

    if batch.has(x, ids):
        call = call._replace(x=batch.of(x), ids=None if ids is None else batch.of(ids))
    if bias is None or not batch.has(bias):
        return call.run()
    result = call._replace(bias=None).run()
    result = result if batch.has(x, ids) else result[None]
    if ids is not None:
        ids = batch.of(ids)
        layers = torch.arange(batch.size, device=ids.device)
        bias = bias[layers.view(batch.size, *[1] * (ids.ndim - 1)), ids]
    while bias.ndim < result.ndim:
        bias = bias.unsqueeze(-2)
    return result + bias


def _dequantize(batch: _Batch) -> Any:
    parts, format, dtype, *shape = batch.args
    stacked = batch.stacked(parts, format, shape[0] if shape else None)
    return ops.dequantize(stacked[0], format, dtype, stacked[1]) if stacked else batch.one_by_one()


def _embedding(batch: _Batch) -> Any:
    return batch.one_by_one() if batch.has(*batch.args[1]) else _by_rows(batch)


def _by_rows(batch: _Batch) -> Any:
    return getattr(ops, batch.name)(*batch.args)


@never_traced
def _apply(name: str, rule: Callable[[_Batch], Any], info: Any, dims: Any, *args: Any) -> Any:
    return rule(_Batch(name, info.batch_size, dims, args)), 0


def register() -> None:
    rules = dict.fromkeys(PRODUCTS, _product) | {
        "dequantize": _dequantize,
        "_embedding": _embedding,
        # A format may have one scale for the whole weight.
        "quantize": _Batch.one_by_one,
        "pack": _by_rows,
        "unpack": _by_rows,
    }
    for name, rule in rules.items():
        torch.library.register_vmap(f"fly::{name}", functools.partial(_apply, name, rule))
