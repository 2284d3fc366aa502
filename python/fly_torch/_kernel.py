"""Kernels from IR text, run without torch."""

import operator
import re
from typing import Any

from fly_torch import _C, _dlpack, _native


def _parse_device(device: str) -> tuple[str, int]:
    match = re.fullmatch(r"(cpu|cuda|hip)(?::(\d{1,4}))?", device)
    if not match:
        raise ValueError(f"unknown device {device!r}: expected 'cpu', 'cuda:N' or 'hip:N'")
    return match[1], 0 if match[1] == "cpu" else int(match[2] or 0)


def _as_integer(value: Any, position: int, expected: str) -> int:
    try:
        return _native.as_int64(operator.index(value))
    except TypeError:
        kind = type(value).__name__
        raise TypeError(f"argument {position} must be {expected}, not {kind}") from None


class Kernel:
    """A `fly.kernel`, as `explain` prints it. The text is valid for one build of fly-torch only.

    Call it with its tensors in order, outputs included, and then its integers. A tensor is any
    DLPack object or an address. It runs where its tensors are; `device` says where addresses are.
    """

    def __init__(self, mlir_text: str) -> None:
        if not isinstance(mlir_text, str):
            raise TypeError(f"Kernel takes IR text, not {type(mlir_text).__name__}")
        self._text = mlir_text
        self._parsed = _C.parse_kernel(mlir_text)
        self._written = self._parsed.written
        # Compiles for this chip instead of the device's own.
        self._chip: str | None = None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self._text,)

    def __repr__(self) -> str:
        return f"<fly_torch.Kernel {self._parsed.name}>"

    def __call__(self, *arguments: Any, device: str | None = None, stream: int = 0) -> None:
        devices = {_parse_device(device)} if device is not None else set()
        borrowed = []
        tensors: list[_C.Layout] = []
        for position, (argument, written) in enumerate(zip(arguments, self._written, strict=False)):
            if not hasattr(argument, "__dlpack__"):
                address = _as_integer(argument, position, "a DLPack object or an address")
                tensors.append(_C.Layout(address % 2**64))
                continue
            borrowed.append(_dlpack.borrow(argument, stream))
            if written and not borrowed[-1].writable:
                raise ValueError(f"argument {position} is an output, but is read-only")
            devices.add(borrowed[-1].device)
            tensors.append(borrowed[-1].layout)
        if len(devices) > 1:
            names = " and ".join(f"{runtime}:{ordinal}" for runtime, ordinal in sorted(devices))
            raise ValueError(f"a kernel runs on one device, but got {names}")
        place = devices.pop() if devices else ("cpu", 0)

        rest = enumerate(arguments[len(tensors) :], start=len(tensors))
        numbers = [_as_integer(number, position, "an integer") for position, number in rest]
        opened = _C.device(*place)
        self._parsed.launch(tensors, numbers, opened, self._chip or opened.target, stream % 2**64)
