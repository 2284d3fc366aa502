"""A format applied to each row as if that were a whole weight, so that rows can come and go."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fly_torch import _formats
from fly_torch._frontend.fakes import Spec, without_data


class Part(NamedTuple):
    # For a weight of one row.
    spec: Spec
    # Such as a code book: it does not depend on the row, and so is not stored.
    is_constant: bool

    @property
    def stored_dtype(self) -> torch.dtype:
        """Torch cannot index every type of one byte."""
        return torch.uint8 if self.spec.dtype.itemsize == 1 else self.spec.dtype


class Layout(NamedTuple):
    parts: list[Part]
    # Whether the parts of a weight are its rows' parts, stacked. Other formats need `vmap`, under
    # which some ops fix the number of rows.
    stacks: bool


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


class _BitCast(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.view(dtype)

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(_info: Any, dims: Any, tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
        return tensor.movedim(dims[0], 0).view(dtype), 0


class _WithBitCasts(TorchFunctionMode):
    """The `vmap` of torch 2.11 has no rule for them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        casts = func is Tensor.view and isinstance(args[-1], torch.dtype)
        return (_BitCast.apply if casts else func)(*args, **kwargs or {})


def _for_each_row(function: Callable[..., Any], *tensors: Tensor) -> Any:
    with _WithBitCasts():
        return torch.vmap(function)(*tensors)


def _encode_each(format: str, rows: Tensor) -> Sequence[Tensor]:
    return list(_for_each_row(lambda row: tuple(_formats.encode(format, row[None])), rows))


@functools.lru_cache(256)
def layout_of(format: str, dtype: torch.dtype, width: int) -> Layout:
    with without_data():
        rows = torch.empty(3, width, dtype=dtype)
        specs = [Spec.of(each) for each in _formats.encode(format, rows[:1])]
        stacked = [(3, *each.shape[1:]) for each in specs if each.shape[:1] == (1,)]
        with contextlib.suppress(ValueError, RuntimeError):
            if [each.shape for each in _formats.encode(format, rows)] == stacked:
                return Layout([Part(each, False) for each in specs], True)
        constant = [each.stride(0) == 0 for each in _encode_each(format, rows)]
        return Layout(list(map(Part, specs, constant)), False)


def encode(format: str, rows: Tensor) -> list[Tensor]:
    parts, stacks = layout_of(format, rows.dtype, int(rows.shape[-1]))
    tensors = (_formats.encode if stacks else _encode_each)(format, rows)
    return [
        _viewed(tensor[..., None].flatten(1), part.stored_dtype)
        for part, tensor in zip(parts, tensors, strict=True)
        if not part.is_constant
    ]


def decode(format: str, dtype: torch.dtype, width: int, *stored: Tensor) -> list[Tensor]:
    parts, stacks = layout_of(format, dtype, width)

    def decode_rows(*own: Tensor) -> Tensor:
        count = own[0].shape[0] if stacks else 1
        given, whole = iter(own), []
        for at, part in enumerate(parts):
            if part.is_constant:
                whole.append(_formats.encode(format, own[0].new_zeros(1, width, dtype=dtype))[at])
            else:
                shape = (count, *part.spec.shape[1:]) if stacks else part.spec.shape
                whole.append(_viewed(next(given), part.spec.dtype).view(shape))
        return _formats.decode(format, whole, (count, width))

    rows = decode_rows(*stored) if stacks else _for_each_row(decode_rows, *stored)[:, 0]
    return [rows.to(dtype)]
