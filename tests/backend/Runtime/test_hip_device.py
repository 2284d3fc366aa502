"""Our code objects, launched by our runtime through HIP on a device or an emulator. The simulator
runs each kernel too, and must agree."""

import fly_torch
import pytest
import torch
from fly_torch._tools.workloads import WORKLOADS
from support import hip, integers
from support.kernels import add_kernel
from support.layouts import LAYOUTS, int8, scales
from support.oracle import Oracle
from support.planes import check_random_planes
from support.products import assert_within_bound, check_linear, experts
from support.small_floats import CONVERSIONS
from support.targets import SENTINEL, check, random_bits, run

pytestmark = hip.needs_device


@pytest.mark.parametrize("name", WORKLOADS)
def test_decode(name):
    make, decode = WORKLOADS[name]
    check(decode, *make(13, 768, "cpu"), target="hip")


@pytest.mark.parametrize(("m", "n"), [(1, 261), (11, 37), (40, 21)])
@pytest.mark.parametrize("name", WORKLOADS)
def test_product(name, m, n):
    make, decode = WORKLOADS[name]
    check_linear(decode, make(n, 768 if m == 1 else 2304, "cpu"), m, "hip", bias=True)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name):
    make, decode = LAYOUTS[name]
    check_linear(decode, make(40, 640, "cpu"), 7, "hip")


@pytest.mark.parametrize("seed", range(6))
def test_planes(seed):
    check_random_planes(seed, "hip")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("m", "n", "k"), [(3, 91, 5), (2, 131, 37), (33, 9, 1001)])
def test_ragged_product(m, n, k, dtype):
    check_linear(int8, (random_bits(n, k, dtype=torch.int8), scales(n, 1)), m, "hip", dtype)


def test_experts():
    parts = [part.unflatten(0, (5, 48)) for part in WORKLOADS["mxfp4"].make(240, 320, "cpu")]
    x, ids = torch.randn(6, 320).bfloat16(), torch.tensor([[4, 0], [2, 4], [-1, 1]])
    bias = scales(48)
    actual = run(experts, x, ids, *parts, bias, target="hip")
    assert_within_bound(actual, experts(x.double(), ids, *parts, bias.double()))


@pytest.mark.parametrize("name", CONVERSIONS)
def test_every_code_of_a_small_float(name):
    check(CONVERSIONS[name].decode, torch.arange(768).byte(), target="hip")


@pytest.mark.parametrize("dtype", integers.INTEGERS[::2], ids=str)
def test_unsigned_operators(dtype):
    def function(a, b, divisor):
        casts = a.float(), a.long(), a.bfloat16()
        return *integers.binary_ops(a, b), *integers.divisions(a, divisor), *casts

    values = integers.edge_values(dtype)
    values = (
        values[[0, 1, 3, 7, 8, 0x7F, 0x80, 0x87, 0xC0, 0xFE, 0xFF]]
        if dtype.itemsize == 1
        else values
    )
    a, b = (each.contiguous() for each in torch.broadcast_tensors(values[:, None], values))
    with Oracle():
        divisor = b.masked_fill(b == 0, 1)
    integers.check_with_oracle(function, a, b, divisor, target="hip")


def test_reductions():
    check(lambda a: (a.sum(1), a.amax(1), a.argmin(1)), random_bits(3, 4111), target="hip")


def test_offsets_past_4_gib():
    step, values, out = 2**32 + 64, random_bits(2, 64), torch.zeros(2, 64, dtype=torch.uint8)
    rows = torch.empty(step + 64, dtype=torch.uint8).as_strided((2, 64), (step, 1))
    kernel = fly_torch.Kernel(fly_torch.explain(lambda a: a >> 1, rows).kernels[0].mlir)
    base = hip.create("hipMalloc", step + 64)
    for position, row in enumerate(values):
        hip.copy(base + position * step, row.data_ptr(), 64)
    with hip.on_device(out) as (address,):
        kernel(base, address, device="hip")
    hip.call("hipFree", base)
    assert torch.equal(out, values >> 1)


def test_a_first_launch_can_be_captured():
    values, out = random_bits(300), torch.full((300,), SENTINEL, dtype=torch.uint8)
    stream, kernel = hip.create("hipStreamCreate"), fly_torch.Kernel(add_kernel(77))
    with hip.on_device(values, out) as addresses:
        _, graph = hip.capture(stream, lambda: kernel(*addresses, 300, device="hip", stream=stream))
        hip.copy(out.data_ptr(), addresses[1], 300)
        assert (out == SENTINEL).all()
        hip.call("hipGraphLaunch", graph, stream)
    assert torch.equal(out, values + 77)


def test_a_launch_on_a_gpu_that_is_not_the_current_one():
    if hip.create("hipGetDeviceCount") < 2:
        pytest.skip("there is one GPU")
    values, out = random_bits(300), torch.full((300,), SENTINEL, dtype=torch.uint8)
    hip.call("hipSetDevice", 1)
    stream = hip.create("hipStreamCreate")
    with hip.on_device(values, out) as addresses:
        hip.call("hipSetDevice", 0)
        fly_torch.Kernel(add_kernel(78))(*addresses, 300, device="hip:1", stream=stream)
        assert hip.create("hipGetDevice") == 0
        hip.call("hipStreamSynchronize", stream)
    assert torch.equal(out, values + 78)


def test_an_error_is_raised_once():
    with pytest.raises(RuntimeError, match=r"HIP error \d+ while opening device 99"):
        fly_torch.Kernel(add_kernel(1))(16, 64, 1, device="hip:99")
    hip.call("hipGetLastError")
