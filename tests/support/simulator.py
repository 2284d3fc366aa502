"""Runs a kernel for a GPU, or for AMX, on the host through tests/simulator."""

import ctypes
import functools
import re

import torch
from fly_torch import _C

from support.paths import BUILD


class SimulatedFaultError(RuntimeError):
    pass


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("ir", "name")),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("arguments", "spans")),
        *(
            (name, ctypes.c_int64)
            for name in ("span_count", "blocks", "threads", "wave_size", "shared")
        ),
    )


@functools.cache
def _library():
    library = ctypes.CDLL(str(BUILD / "libfly_simulator.so"))
    library.flySimulate.restype = ctypes.c_char_p
    return library


def _span(tensor, writable, contested):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    length = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return (
        tensor.data_ptr(),
        tensor.data_ptr() + length,
        writable,
        contested is None or any(tensor is it for it in contested),
    )


def simulate(mlir, chip, inputs, outputs, numbers, edit=lambda ir: ir, contested=None):
    """`edit` may change the LLVM IR, to show what the simulator notices. An earlier kernel may
    still be using the `contested` tensors, which by default are all."""
    built = _C.compile(mlir, chip)
    spans = [_span(each, False, contested) for each in inputs]
    spans += [_span(each, True, contested) for each in outputs]
    arguments, blocks = [span[0] for span in spans] + list(numbers), built.work(numbers)
    # Only a kernel that reads early takes this.
    arguments.append(sum(1 << at for at, span in enumerate(spans[:63]) if not span[-1]))
    if not built.threads:
        # A CPU's kernel takes its arguments from memory, and does all the work in one call.
        own = torch.tensor(arguments), torch.zeros(1).int(), torch.full([built.shared], 0xCD).byte()
        spans += [_span(each, True, contested) for each in own]
        arguments, blocks = [own[0].data_ptr(), 0, blocks, *(it.data_ptr() for it in own[1:])], 1
    launch = _Launch(
        edit(built.llvm).encode(),
        built.name.encode(),
        (ctypes.c_int64 * len(arguments))(*arguments),
        (ctypes.c_int64 * (4 * len(spans)))(*(field for span in spans for field in span)),
        len(spans),
        blocks,
        built.threads or 1,
        1 if not built.threads else 64 if "+wavefrontsize64" in built.llvm else 32,
        built.shared,
    )
    if fault := _library().flySimulate(ctypes.byref(launch)):
        raise SimulatedFaultError(fault.decode())


def simulate_phases(sources, chip, inputs, outputs, integers=(), edit=lambda ir: ir):
    """The workspace starts as NaNs."""
    workspace = [torch.full((size,), 0xFF, dtype=torch.uint8) for size in sources.workspace]
    contested = None
    for each in sources.kernels:
        written, numbers = [*outputs, *workspace], [*each.sizes, *integers]
        before = [it.clone() for it in workspace]
        simulate(each.text, chip, inputs, written, numbers, edit, contested)
        # The staging admits the next launch only after its own wait, so it alone still runs.
        staged = [it for it, old in zip(workspace, before, strict=True) if not it.equal(old)]
        contested = staged if "phase stage" in each.text else None


def without_calls(intrinsic):
    """An edit for `simulate`."""

    def edit(ir):
        edited, removed = re.subn(rf"(?m)^ .*call void .*{intrinsic}.*\n", "", ir)
        assert removed
        return edited

    return edit
