"""A HIP device, real or emulated, without a ROCm build of torch."""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import fly_torch
import torch
from fly_torch import _C

# For a device whose HIP does not know the chip that it is.
_ACTUAL_CHIP = os.environ.get("FLY_TORCH_TEST_CHIP")

# Stands before HIP, and labels a gfx950 code object as one for gfx942.
_RELABEL = """
    #include <dlfcn.h>
    #include <elf.h>
    #include <string>
    extern "C" int hipModuleLoadData(void **module, const Elf64_Ehdr *elf) {
      auto &image = *new std::string((const char *)elf, elf->e_shoff + elf->e_shnum * 64);
      if (size_t name = image.find("--gfx950"); name != image.npos) {
        image.replace(name, 8, "--gfx942");
        ((Elf64_Ehdr *)image.data())->e_flags ^= 0x4F ^ 0x4C;
      }
      return ((int (*)(void **, void *))dlsym(RTLD_NEXT, __func__))(module, image.data());
    }
"""


def build_library(source, folder, *flags):
    """Under a name that our runtime takes for HIP's."""
    path = Path(folder, "libamdhip64_test.so")
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-xnone", *flags, "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@functools.cache
def library():
    if not _ACTUAL_CHIP:
        return ctypes.CDLL("libamdhip64.so")
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"-L{each}" for each in os.environ.get("LD_LIBRARY_PATH", ".").split(":")]
        return ctypes.CDLL(
            build_library(_RELABEL, folder, *flags, "-Wl,--no-as-needed", "-lamdhip64")
        )


@functools.cache
def absence():
    """Why there is no device, or ""."""
    try:
        library()
        chip()
    except (OSError, RuntimeError) as error:
        return f"no HIP device or emulator: {error}"
    return ""


@functools.cache
def chip():
    return _ACTUAL_CHIP or _C.device("hip", 0).chip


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
def on_device(*tensors):
    """Gives the addresses of copies, and afterwards brings those back."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    bases = [create("hipMalloc", storage.nbytes()) for storage in storages]
    for base, storage in zip(bases, storages, strict=True):
        copy(base, storage.data_ptr(), storage.nbytes())
    yield [
        base + tensor.storage_offset() * tensor.element_size()
        for base, tensor in zip(bases, tensors, strict=True)
    ]
    call("hipDeviceSynchronize")
    for base, storage in zip(bases, storages, strict=True):
        copy(storage.data_ptr(), base, storage.nbytes())
        call("hipFree", base)


def kernel(mlir):
    compiled = fly_torch.Kernel(mlir)
    compiled._chip = _ACTUAL_CHIP
    return compiled


def launch(mlir, inputs, outputs, numbers):
    before = [
        torch.tensor([], dtype=torch.uint8).set_(each.untyped_storage()).clone() for each in inputs
    ]
    with on_device(*inputs, *outputs) as addresses:
        kernel(mlir)(*addresses, *numbers, device="hip")
    for tensor, kept in zip(inputs, before, strict=True):
        assert torch.equal(kept.new_empty(0).set_(tensor.untyped_storage()), kept)
