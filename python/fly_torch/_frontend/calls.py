"""The private ops through which a graph calls our kernels (csrc/ops/RegionOps.cpp)."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fly_torch import _C
from fly_torch._frontend.sizes import dense_strides, evaluate

_MAX_FIXED_TENSORS = 8
_MAX_UPDATE_RESULTS = 4
_DIGEST_LENGTH = 32


@dataclass(frozen=True)
class Call:
    """The arguments of any of the ops, as nodes or as values."""

    description: str
    tensors: Sequence[Any]
    numbers: Sequence[Any]

    @staticmethod
    def unpack(description: str, *args: Any) -> "Call":
        if isinstance(args[0], list | tuple):
            return Call(description, [each for part in args[:-1] for each in part], args[-1])
        if isinstance(args[-1], list | tuple):
            return Call(description, args[:-1], args[-1])
        return Call(description, args, [])

    @property
    def digest(self) -> str:
        """The same for like kernels, wherever the user wrote them."""
        return self.description[:_DIGEST_LENGTH]

    @functools.cached_property
    def interface(self) -> _C.Interface:
        return _C.interface_of(self.description)

    @property
    def device(self) -> torch.device:
        return torch.device(self.interface.device)

    @property
    def symbol_count(self) -> int:
        """The first of the numbers are this many sizes."""
        return self.interface.size_count

    def on_device(self, device: torch.device) -> "Call":
        """Of a call that was traced on the CPU, and now has its real tensors."""
        if device.type == "cpu":
            return self
        on_host = [at for at, each in enumerate(self.tensors) if each.device.type == "cpu"]
        return replace(self, description=_C.on_device(self.description, str(device), on_host))

    def reordered(self, order: Sequence[int]) -> "Call":
        tensors = [self.tensors[position] for position in order]
        return Call(_C.reordered(self.description, order), tensors, self.numbers)

    def pack(self) -> tuple[Any, tuple[Any, ...]]:
        """The cheapest op that serves, and its arguments."""
        count, numbers = len(self.tensors), list(self.numbers)
        if targets := self.interface.target_count:
            op = getattr(torch.ops.fly, f"_update{len(self.interface.outputs)}").default
            parts = list(self.tensors[:-targets]), list(self.tensors[-targets:])
            return op, (self.description, *parts, numbers)
        several = len(self.interface.outputs) > 1
        if several or not 0 < count <= _MAX_FIXED_TENSORS:
            # Inductor's C++ wrapper cannot take a list of one result.
            op = torch.ops.fly._run if several else torch.ops.fly._run_any
            return op.default, (self.description, list(self.tensors), numbers)
        op = getattr(torch.ops.fly, f"_run{count}{'_sized' if numbers else ''}").default
        return op, (self.description, *self.tensors, *([numbers] if numbers else []))

    def example(self) -> _C.Example:
        """Of a call on real tensors."""
        layouts = [
            _C.Layout(each.data_ptr(), str(each.dtype).split(".")[1], each.shape, each.stride())
            for each in self.tensors
        ]
        return _C.Example(layouts, self.numbers[: self.symbol_count])

    def allocate_outputs(self) -> list[torch.Tensor]:
        def allocate(output: _C.Output) -> torch.Tensor:
            shape = [evaluate(size, self.numbers.__getitem__) for size in output.shape]
            strides, dtype = dense_strides(shape, output.order), getattr(torch, output.dtype)
            return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

        return list(map(allocate, self.interface.outputs))


# Gives the new tensors, and writes the targets.
RunKernel = Callable[[Call], list[torch.Tensor]]


def is_kernel_call(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target.name().startswith("fly::_run")


def _as_results(outputs: Sequence[torch.Tensor]) -> Any:
    """As an op with that many results gives them."""
    return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)


def returns_list(target: object) -> bool:
    return target is torch.ops.fly._run.default


def _register() -> None:
    torch.library.register_fake("fly::_run", lambda *args: Call.unpack(*args).allocate_outputs())
    counts = range(1, _MAX_FIXED_TENSORS + 1)
    for suffix in ("_any", *counts, *(f"{count}_sized" for count in counts)):
        torch.library.register_fake(
            f"fly::_run{suffix}", lambda *args: Call.unpack(*args).allocate_outputs()[0]
        )
    for count in range(_MAX_UPDATE_RESULTS + 1):
        torch.library.register_fake(
            f"fly::_update{count}", lambda *args: _as_results(Call.unpack(*args).allocate_outputs())
        )


_register()
