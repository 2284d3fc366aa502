"""Reads the layout of an object that speaks DLPack."""

import ctypes
from dataclasses import dataclass
from typing import Any

# By DLPack's device type. Pinned host memory is the CPU's.
_RUNTIMES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "hip", 11: "cpu", 13: "cuda"}

# By DLPack's type code, bits and lanes.
_DTYPES = {
    **{(0, bits, 1): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits, 1): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits, 1): f"float{bits}" for bits in (16, 32, 64)},
    (0, 1, 1): "bool",
    (1, 1, 1): "bool",
    (4, 16, 1): "bfloat16",
    (6, 8, 1): "bool",
    (10, 8, 1): "float8_e4m3fn",
    (11, 8, 1): "float8_e4m3fnuz",
    (12, 8, 1): "float8_e5m2",
    (13, 8, 1): "float8_e5m2fnuz",
    (14, 8, 1): "float8_e8m0fnu",
    (17, 4, 2): "float4_e2m1fn_x2",
}
_READ_ONLY_OR_COPIED = 0b11


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Borrowed:
    """A tensor's memory, which stays alive as long as this does."""

    capsule: object
    device: tuple[str, int]
    writable: bool
    layout: dict[str, object]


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
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(address)
        tensor, writable = versioned.tensor, not versioned.flags & _READ_ONLY_OR_COPIED
    else:
        tensor, writable = _Tensor.from_address(address), True

    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TypeError(f"DLPack type code {tensor.code} of {tensor.bits} bits is not supported")
    if tensor.device_type not in _RUNTIMES:
        raise TypeError(f"DLPack device type {tensor.device_type} is not supported")
    runtime = _RUNTIMES[tensor.device_type]
    sizes = tensor.sizes[: tensor.rank]
    layout = {
        "address": tensor.data + tensor.byte_offset,
        "dtype": dtype,
        "sizes": sizes,
        "strides": tensor.strides[: tensor.rank] if tensor.strides else row_major_strides(sizes),
    }
    return Borrowed(
        capsule, (runtime, 0 if runtime == "cpu" else tensor.device_id), writable, layout
    )


def row_major_strides(sizes: list[int]) -> list[int]:
    strides = [1] * len(sizes)
    for dim in reversed(range(1, len(sizes))):
        strides[dim - 1] = strides[dim] * sizes[dim]
    return strides
