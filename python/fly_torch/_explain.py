"""What the backend does with a function."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fly_torch import _native
from fly_torch._ops import Call
from fly_torch._rewrite import Fallback
from fly_torch._trace import import_kernel, run_natively, trace


@dataclass(frozen=True, repr=False)
class KernelReport:
    name: str
    mlir: str
    asm: str
    binary: bytes
    _chip: str

    def __repr__(self) -> str:
        return f"<kernel {self.name} for {self._chip}, {len(self.binary)} bytes>"


@dataclass(frozen=True, repr=False)
class Report:
    kernels: list[KernelReport]
    fallbacks: list[Fallback]

    def __repr__(self) -> str:
        lines = [f"kernels: {len(self.kernels)}, fallbacks: {len(self.fallbacks)}"]
        lines += [f"\n{kernel!r}\n{kernel.mlir.rstrip()}" for kernel in self.kernels]
        if self.fallbacks:
            lines += ["\nLeft to Inductor:", *(f"  {fallback}" for fallback in self.fallbacks)]
        return "\n".join(lines)


def _chip_of(call: Call) -> str:
    if call.region["device"] == "cpu":
        return "cpu"
    runtime = "hip" if torch.version.hip else "cuda"
    device = _native.request("device", runtime=runtime, ordinal=call.region["device_index"])
    return str(device["chip"])


def _in_order_of(args: Sequence[Any], call: Call) -> Call:
    """The same call with the function's own arguments first and in order, as `Kernel` is called."""
    addresses = [leaf.data_ptr() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]

    def rank(position: int) -> int:
        address = call.tensors[position].data_ptr()
        return addresses.index(address) if address in addresses else len(addresses)

    order = sorted(range(len(call.tensors)), key=rank)
    region = call.region | {"inputs": [call.region["inputs"][position] for position in order]}
    return Call(json.dumps(region), [call.tensors[position] for position in order], call.numbers)


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None) -> Report:
    """Runs `fn(*args)` once, and reports our kernels and the ops that are left to Inductor.

    `target` names a chip to compile for, such as "gfx942" or "sm_90"; no device is needed. The
    default is the device that each kernel's tensors are on.
    """
    if target is not None:
        _native.request("check_chip", chip=str(target))
    kernels: dict[tuple[str, str], KernelReport] = {}

    def run_and_record(call: Call) -> list[torch.Tensor]:
        outputs = run_natively(call)
        mlir, chip = import_kernel(_in_order_of(args, call))[0], target or _chip_of(call)
        if outputs[0].numel() and (mlir, chip) not in kernels:
            built = _native.request("compile", kernel=mlir, chip=chip)
            binary = bytes.fromhex(built["binary"])
            kernels[mlir, chip] = KernelReport(built["name"], mlir, built["assembly"], binary, chip)
        return outputs

    _, fallbacks = trace(fn, args, run_and_record)
    return Report(list(kernels.values()), fallbacks)
