"""Reads the layout of an object that speaks DLPack."""

from dataclasses import dataclass
from typing import Any

from fly_torch import _C

# By DLPack's device type. Pinned host memory is the CPU's.
_RUNTIMES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "hip", 11: "cpu", 13: "cuda"}


@dataclass(frozen=True)
class Borrowed:
    """A tensor's memory, which stays alive as long as this does."""

    capsule: object
    device: tuple[str, int]
    writable: bool
    layout: _C.Layout


def _export(source: Any, stream: int) -> object:
    # The producer orders its pending work before the stream that it is given. CUDA's default
    # stream goes by 1 here.
    runtime = _RUNTIMES.get(source.__dlpack_device__()[0], "cpu")
    options = {} if runtime == "cpu" else {"stream": stream or int(runtime == "cuda")}
    try:
        return source.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        return source.__dlpack__(**options)


def borrow(source: Any, stream: int) -> Borrowed:
    capsule = _export(source, stream)
    layout, device_type, ordinal, writable = _C.read_dlpack(capsule)
    if device_type not in _RUNTIMES:
        raise TypeError(f"DLPack device type {device_type} is not supported")
    runtime = _RUNTIMES[device_type]
    return Borrowed(capsule, (runtime, 0 if runtime == "cpu" else ordinal), writable, layout)
