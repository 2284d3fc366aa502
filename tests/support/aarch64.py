"""Runs an AArch64 kernel under QEMU."""

import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from fly_torch import _C

from support.paths import llvm_tools

needs_qemu = pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="no qemu-aarch64")

# It maps its standard input at a fixed address. There lie the work, the fault, the address of the
# thread's own memory, and the arguments.
_BASE, _PAGE = 1 << 32, 4096
_START = """
    .text
    .globl _start
_start:
    mov x0, #{base}
    ldr x1, ={size}
    mov x2, #3      // PROT_READ | PROT_WRITE
    mov x3, #0x11   // MAP_SHARED | MAP_FIXED
    mov x4, #0
    mov x5, #0
    mov x8, #222    // mmap
    svc #0
    mov x1, #0
    ldr x2, [x0]
    add x3, x0, #8
    ldr x4, [x0, #16]
    add x0, x0, #24
    bl {name}
    mov x0, #0
    mov x8, #93     // exit
    svc #0
"""
_CPUS = {"aarch64-dotprod": "neoverse-n1", "aarch64-i8mm": "max"}


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def emulate(mlir, chip, tensors, numbers):
    built, starts = _C.compile(mlir, chip), [_PAGE]
    for each in tensors:
        starts.append(starts[-1] + -(-each.untyped_storage().nbytes() // _PAGE) * _PAGE)
    size = starts[-1] + built.shared + _PAGE
    pointers = [
        _BASE + start + each.storage_offset() * each.element_size()
        for start, each in zip(starts, tensors, strict=False)
    ]
    words = [built.work(numbers), 0, _BASE + starts[-1], *pointers, *numbers]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "memory").write_bytes(struct.pack(f"{len(words)}q", *words).ljust(size, b"\xcd"))
        memory = torch.from_file(str(folder / "memory"), True, size, dtype=torch.uint8)
        places = [
            memory[at:][: len(_bytes_of(it))] for at, it in zip(starts, tensors, strict=False)
        ]
        for place, each in zip(places, tensors, strict=True):
            place.copy_(_bytes_of(each))

        start = _START.format(base=_BASE, size=size, name=built.name)
        (folder / "kernel.s").write_text(built.assembly + start)
        target = ["--target=aarch64-linux-gnu", "-march=armv8.2-a+dotprod+i8mm"]
        linking = ["-nostdlib", "-static", "-fuse-ld=lld", "-o", "kernel"]
        subprocess.run(
            [llvm_tools() / "clang", *target, *linking, "kernel.s"], cwd=folder, check=True
        )
        with (folder / "memory").open("r+b") as file:
            command = ["qemu-aarch64", "-cpu", _CPUS[chip], folder / "kernel"]
            subprocess.run(command, stdin=file, check=True)

        assert not memory[8:12].any(), "the kernel reports a fault"
        for place, each in zip(places, tensors, strict=True):
            _bytes_of(each).copy_(place)
