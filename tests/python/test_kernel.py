"""`fly_torch.Kernel`."""

import fly_torch
import numpy as np
import pytest
import torch
from fly_torch import Kernel
from fly_torch._tools.workloads import WORKLOADS
from support.kernels import add_kernel, run_python
from support.targets import DEVICES, assert_same_bits, needs_gpu, random_bits


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_what_explain_prints_runs(name, device):
    make, decode = WORKLOADS[name]
    parts = make(4, 512, device)
    kernel, expected = Kernel(fly_torch.explain(decode, *parts).kernels[0].mlir), decode(*parts)
    by_object, by_address = torch.zeros_like(expected), torch.zeros_like(expected)
    kernel(*parts, by_object)
    runtime = "hip" if device == "cuda" and torch.version.hip else device
    kernel(*(each.data_ptr() for each in (*parts, by_address)), device=runtime)
    assert_same_bits((by_object, by_address), (expected, expected))


def test_torch_is_not_needed():
    run_python("""
        import sys
        sys.modules["torch"] = None
        import numpy as np, fly_torch
        from support.kernels import add_kernel
        values, out = np.arange(201, dtype=np.uint8)[1:], np.zeros(200, np.uint8)
        fly_torch.Kernel(add_kernel(100))(values, out)
        assert (out == values + 100).all()
    """)


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_dlpack_keeps_the_sign_of_storage(bits):
    kernel = Kernel(add_kernel(-1, f"ui{bits}", f"i{bits}"))
    values, out = np.zeros(5, f"uint{bits}"), np.zeros(5, f"uint{bits}")
    kernel(values, out)
    assert out.tolist() == [2**bits - 1] * 5
    with pytest.raises(RuntimeError, match=rf"uint{bits} \(ui{bits} .* int{bits} \(i{bits} "):
        kernel(values.view(f"int{bits}"), out)


def test_a_bool_is_one_bit():
    mlir = fly_torch.explain(lambda a: a.to(torch.int8), torch.ones(3, dtype=bool)).kernels[0].mlir
    out = np.zeros(3, np.int8)
    Kernel(mlir)(np.array([True, False, True]), out)
    assert "!fly.memref<i1" in mlir
    assert out.tolist() == [1, 0, 1]


def test_sizes_can_be_given():
    values, out = np.ones(9, np.uint8), np.zeros(9, np.uint8)
    Kernel(add_kernel(2))(values.ctypes.data, out.ctypes.data, 4)
    assert out.tolist() == [3] * 4 + [0] * 5


BYTES = np.zeros(16, np.uint8)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((BYTES,), {}, "takes 2 tensors"),
        ((BYTES, BYTES[:9].copy()), {}, r"must have shape \[16\].*has shape \[9\]"),
        ((BYTES[::2], BYTES[:8].copy()), {}, r"strides \[1\].*strides \[2\]"),
        ((BYTES[:8], BYTES[4:12]), {}, "overlap"),
        ((BYTES, np.broadcast_to(BYTES.copy(), 16)), {}, "read-only"),
        ((BYTES, "text"), {}, "DLPack object or an address, not str"),
        ((BYTES, BYTES.astype(complex)), {}, "not supported"),
        ((BYTES, 0), {}, "null address"),
        ((16, 64), {}, "no tensor shows the size s0"),
        ((16, 64, -1), {}, "size s0 is -1"),
        ((BYTES, BYTES.copy()), {"device": "cuda:0"}, "one device, but got cpu:0 and cuda:0"),
        ((16, 64, 1), {"device": "tpu"}, "unknown device"),
        ((16, 64, 1), {"device": "cuda:99"}, "libcuda.so was not found|CUDA error"),
        ((16, 64, 1), {"device": "hip:99"}, "libamdhip64 was not found|HIP"),
    ],
)
def test_bad_calls(arguments, options, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        Kernel(add_kernel(1))(*arguments, **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fly.kernel", "fly.kernle", "line 2.*fly.kernle"),
        ("ui8", "si8", "no storage type"),
        (": i8\n        fly.map", ": ui8\n        fly.map", "signless|different type"),
        (", %n: index", "", "undeclared|%n"),
        ("%out[", "%in[", "both loads and stores"),
        ("arith.addi", "arith.ceildivui", "cannot be part of a kernel"),
        ("@add", '@"llvm.trap"', "its name must be"),
    ],
)
def test_malformed_text(old, new, message):
    with pytest.raises(RuntimeError, match=f"malformed kernel.*({message})"):
        Kernel(add_kernel(1).replace(old, new))


def test_no_truncation_of_a_kernel_is_accepted():
    text = add_kernel(1)
    for length in range(0, len(text), 7):
        with pytest.raises(RuntimeError, match="malformed kernel"):
            Kernel(text[:length])


@needs_gpu
def test_a_failed_launch_is_an_exception():
    values, out = random_bits(64).cuda(), random_bits(64).cuda()
    kernel = Kernel(add_kernel(1, wide=True))
    with pytest.raises(RuntimeError, match="too large"):
        kernel(1 << 52, 1 << 56, 1 << 50, device="hip" if torch.version.hip else "cuda")
    kernel(values, out)
    assert_same_bits(out, values + 1)
