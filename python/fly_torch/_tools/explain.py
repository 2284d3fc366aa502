"""What the backend does with a function."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fly_torch import _C
from fly_torch._frontend.calls import Call
from fly_torch._frontend.chips import target_of
from fly_torch._frontend.rewrite import Fallback
from fly_torch._frontend.trace import run_natively, trace
from fly_torch._nn.repacking import reasons_for
from fly_torch._tools.figures import Figures, read_figures


@dataclass(frozen=True, repr=False)
class KernelReport:
    name: str
    mlir: str
    asm: str
    binary: bytes
    # The same IR, with the lines of the user's code.
    _located: str
    _chip: str
    _figures: Figures | None

    def __repr__(self) -> str:
        return f"<kernel {self.name} for {self._chip}, {len(self.binary)} bytes>"


@dataclass(frozen=True, repr=False)
class Report:
    kernels: list[KernelReport]
    fallbacks: list[Fallback]
    # Of the layers that `repack_` has left as they were.
    _reasons: Sequence[str] = ()

    def __repr__(self) -> str:
        lines = [f"kernels: {len(self.kernels)}, fallbacks: {len(self.fallbacks)}"]
        for kernel in self.kernels:
            lines += [f"\n{kernel!r}", *([str(kernel._figures)] if kernel._figures else [])]
            lines.append(kernel._located.rstrip())
        if self.fallbacks:
            lines += ["\nNot in our kernels:", *(f"  {fallback}" for fallback in self.fallbacks)]
        if self._reasons:
            lines += ["\nNot repacked:", *(f"  {reason}" for reason in self._reasons)]
        return "\n".join(lines)


def _in_order_of(args: Sequence[Any], call: Call) -> Call:
    """The same call with the function's own arguments first and in order, as `Kernel` is called."""
    addresses = [leaf.data_ptr() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]

    def rank(position: int) -> int:
        address = call.tensors[position].data_ptr()
        return addresses.index(address) if address in addresses else len(addresses)

    order = sorted(range(len(call.tensors)), key=rank)
    return call.reordered(order)


def _compile(source: tuple[str, str], located: str) -> KernelReport:
    mlir, chip = source
    built = _C.compile(mlir, chip)
    asm = built.assembly
    figures = read_figures(asm, built) if chip.startswith("gfx") else None
    name = chip.partition(":")[0]
    return KernelReport(built.name, mlir, asm, built.binary, located, name, figures)


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None) -> Report:
    """Runs `fn(*args)` once, and reports our kernels and the ops that are left to Inductor.

    `target` names a chip to compile for, such as "gfx942" or "sm_90"; no device is needed. The
    default is the device that each kernel's tensors are on.
    """
    if target is not None:
        _C.check_chip(str(target))
    # Each is IR and a chip, once and in order.
    sources: dict[tuple[str, str], str] = {}
    unfused: list[Fallback] = []
    addresses: set[int] = set()

    def run_and_record(call: Call) -> list[torch.Tensor]:
        outputs, chip = run_natively(call), target or target_of(call.device)
        addresses.update(each.data_ptr() for each in call.tensors)
        ordered = _in_order_of(args, call)
        imported = _C.sources_of(ordered.description, chip, ordered.example())
        if imported.unfused:
            reason = "at this batch size the vendor's product of decoded weights is faster"
            unfused.append(Fallback("the matrix product", reason, "chosen at launch"))
        for kernel in imported.kernels:
            sources.setdefault((kernel.text, chip), kernel.located)
        return outputs

    _, fallbacks = trace(fn, args, run_and_record, stands_aside=True, chip=target)
    with ThreadPoolExecutor() as pool:
        kernels = list(pool.map(_compile, sources, sources.values()))
    return Report(kernels, fallbacks + unfused, reasons_for(addresses))
