"""A HIP device, real or emulated, without a ROCm build of torch."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fly_torch
import pytest
import torch
from fly_torch import _C


def build_library(source, folder, *flags, name="libamdhip64_test.so"):
    """By default under a name that our runtime takes for HIP's."""
    path = Path(folder, name)
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-xnone", *flags, "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@functools.cache
def library():
    return ctypes.CDLL("libamdhip64.so")


@functools.cache
def absence():
    """Why there is no device, or ""."""
    try:
        library()
        target()
    except (OSError, RuntimeError) as error:
        return f"no HIP device or emulator: {error}"
    return ""


def target():
    return _C.device("hip", 0).target


needs_device = pytest.mark.skipif(bool(absence()), reason=absence())


def call(name, *args):
    """Integers are passed as 64 bits."""
    args = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in args]
    status = getattr(library(), name)(*args)
    assert status == 0, f"{name} gave {status}"


def create(name, *args):
    """The handle or address that a function gives through its first argument."""
    handle = ctypes.c_uint64()
    call(name, ctypes.byref(handle), *args)
    return handle.value


def copy(to, source, size):
    call("hipMemcpy", to, source, size, 4)


@contextlib.contextmanager
def without_races():
    """Waits for the device at the end. An emulator's race detector reports on standard error."""
    earlier = os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
            call("hipDeviceSynchronize")
        finally:
            os.dup2(earlier, 2)
            os.close(earlier)
            log.seek(0)
            sys.stderr.write(reports := log.read())
    assert "END_RACE" not in reports, "the emulator found a race"


def capture(stream, work):
    """What `work` gives, and a graph of what it has put on the stream."""
    graph = ctypes.c_uint64()
    call("hipStreamBeginCapture", stream, 0)
    result = work()
    call("hipStreamEndCapture", stream, ctypes.byref(graph))
    return result, create("hipGraphInstantiate", graph, 0, 0, 0)


@contextlib.contextmanager
def on_device(*tensors):
    """Gives the addresses of copies, and afterwards brings those back."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    bases = [create("hipMalloc", storage.nbytes()) for storage in storages]
    for base, storage in zip(bases, storages, strict=True):
        copy(base, storage.data_ptr(), storage.nbytes())
    with without_races():
        yield [
            base + tensor.storage_offset() * tensor.element_size()
            for base, tensor in zip(bases, tensors, strict=True)
        ]
    for base, storage in zip(bases, storages, strict=True):
        copy(storage.data_ptr(), base, storage.nbytes())
        call("hipFree", base)


def launch(mlir, inputs, outputs, numbers):
    before = [
        torch.tensor([], dtype=torch.uint8).set_(each.untyped_storage()).clone() for each in inputs
    ]
    with on_device(*inputs, *outputs) as addresses:
        fly_torch.Kernel(mlir)(*addresses, *numbers, device="hip")
    for tensor, kept in zip(inputs, before, strict=True):
        assert torch.equal(kept.new_empty(0).set_(tensor.untyped_storage()), kept)


def launch_phases(sources, chip, inputs, outputs, integers):
    """The workspace starts as NaNs."""
    workspace = [torch.full((size,), 0xFF, dtype=torch.uint8) for size in sources.workspace]
    with on_device(*inputs, *outputs, *workspace) as addresses:
        for each in sources.kernels:
            kernel = fly_torch.Kernel(each.text)
            kernel._chip = chip
            kernel(*addresses, *each.sizes, *integers, device="hip")
