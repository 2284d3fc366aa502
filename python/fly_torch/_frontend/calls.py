"""The private ops through which a graph calls our kernels (csrc/ops/RegionOps.cpp)."""

import base64
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fly_torch import _C, _ops  # noqa: F401 (it defines the ops)
from fly_torch._frontend.sizes import dense_strides, evaluate

_MAX_FIXED_TENSORS = 8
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
            return Call(description, *args)
        if isinstance(args[-1], list | tuple):
            return Call(description, args[:-1], args[-1])
        return Call(description, args, [])

    @staticmethod
    def of_region(region: dict[str, Any], tensors: Sequence[Any], numbers: Sequence[Any]) -> "Call":
        text = json.dumps(region, separators=(",", ":"))
        return Call(_C.describe(text), tensors, numbers)

    @functools.cached_property
    def region(self) -> dict[str, Any]:
        region: dict[str, Any] = json.loads(base64.b64decode(self.description[_DIGEST_LENGTH:]))
        return region

    def pack(self) -> tuple[Any, tuple[Any, ...]]:
        """The cheapest op that serves, and its arguments."""
        count, numbers = len(self.tensors), list(self.numbers)
        several = len(self.region["outputs"]) > 1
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
        return _C.Example(layouts, self.numbers[: self.region["symbols"]])

    def allocate_outputs(self) -> list[torch.Tensor]:
        kind = self.region["device"]
        device = torch.device(kind if kind == "cpu" else f"{kind}:{self.region['device_index']}")
        outputs = []
        for output in self.region["outputs"]:
            node = self.region["nodes"][output["node"]]
            shape = [evaluate(size, self.numbers) for size in node["shape"]]
            strides = dense_strides(shape, output["order"])
            dtype = getattr(torch, node["dtype"])
            outputs.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        return outputs


RunKernel = Callable[[Call], list[torch.Tensor]]


def is_kernel_call(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target.name().startswith("fly::_run")


def returns_list(target: object) -> bool:
    return target is torch.ops.fly._run.default


def _register() -> None:
    torch.library.register_fake("fly::_run", lambda *args: Call.unpack(*args).allocate_outputs())
    counts = range(1, _MAX_FIXED_TENSORS + 1)
    for suffix in ("_any", *counts, *(f"{count}_sized" for count in counts)):
        torch.library.register_fake(
            f"fly::_run{suffix}", lambda *args: Call.unpack(*args).allocate_outputs()[0]
        )


_register()
