"""Our torch ops through HIP, with a stand-in for a ROCm build of torch. With a real one, the
suite's tests for "cuda" do this job."""

import ctypes
import functools
import hashlib

import pytest
import torch
import torch.nn.functional as F
from fly_torch import _C
from fly_torch._frontend.trace import trace
from support import hip
from support.paths import ROOT
from support.products import assert_within_bound
from support.rocm_torch import RocmTorch, needs_idle_cuda_build, on_gpu, on_host
from support.targets import SENTINEL, assert_same_bits

# With `count_compiled`, each test has a process of its own.
pytestmark = [needs_idle_cuda_build, pytest.mark.usefixtures("count_compiled")]
DEPTH, FORMAT, NON_BLOCKING = 256, "mxfp4", 1

# Two GPUs that run nothing, and note each launch.
IDLE_HIP = """
    #include "Runtime/HipApi.h"
    #include <cstring>
    #define SUCCEEDS(name) int name() { return 0; }
    extern "C" {
    long current, seen[5];
    SUCCEEDS(hipGetErrorString) SUCCEEDS(hipGetLastError) SUCCEEDS(hipStreamSynchronize)
    SUCCEEDS(hipModuleLoadData) SUCCEEDS(hipModuleGetFunction)
    int hipGetDeviceCount(int *count) { return *count = 2, 0; }
    int hipGetDevice(int *ordinal) { return *ordinal = current, 0; }
    int hipSetDevice(int ordinal) { return current = ordinal, 0; }
    int hipGetDevicePropertiesR0600(fly::hip::DeviceProperties *gpu) {
      return gpu->processors = 38, gpu->sharedBytes = 65536, strcpy(gpu->chip, "gfx942"), 0;
    }
    int hipModuleLaunchKernel(long, int, int, int, int, int, int, int, long stream, long **at) {
      long launch[] = {current, stream, *at[0], *at[1], *at[2]};
      return memcpy(seen, launch, sizeof seen), 0;
    }
    }
"""


@functools.cache
def start():
    size = 16 << 20
    memory = hip.create("hipHostMalloc", size, 0)
    ctypes.memset(memory, SENTINEL, size)
    return RocmTorch(memory, size, hip.library().hipStreamSynchronize)


def new_stream():
    return hip.create("hipStreamCreateWithFlags", NON_BLOCKING)


def packed(*rows):
    return torch.ops.fly.quantize(torch.randn(*rows, DEPTH).bfloat16() / 16, FORMAT)


def linear(x, parts):
    return torch.ops.fly.linear(x, parts, FORMAT)


def finished(function, *args):
    """Its result for copies of the arguments on the GPU."""
    args, before = on_gpu(args), _C.launch_count()
    with hip.without_races():
        result = function(*args)
    assert _C.launch_count() > before
    return on_host(result)


def is_untouched(tensor):
    return bool((on_host(tensor).view(torch.uint8) == SENTINEL).all())


@pytest.mark.skipif(not hip.absence(), reason="the real HIP is loaded")
def test_an_op_takes_the_gpu_and_the_stream_of_its_tensors(tmp_path):
    idle = ctypes.CDLL(hip.build_library(IDLE_HIP, tmp_path, f"-I{ROOT / 'backend'}"))
    memory = torch.zeros(1 << 20, dtype=torch.uint8)
    rocm = RocmTorch(memory.data_ptr(), len(memory), idle.hipStreamSynchronize)
    rocm.streams[:] = 1 << 41, 1 << 42
    for ordinal in (1, 0):
        parts = on_gpu(packed(24), f"cuda:{ordinal}")
        weight = torch.ops.fly.dequantize(parts, FORMAT, torch.bfloat16)
        gpu, stream, *addresses = (ctypes.c_int64 * 5).in_dll(idle, "seen")
        assert weight.device == parts[0].device
        assert (gpu, stream) == (ordinal, rocm.streams[ordinal])
        assert {*addresses} == {each.data_ptr() for each in (*parts, weight)}


@hip.needs_device
def test_direct_ops():
    rocm, ops = start(), torch.ops.fly
    rocm.streams[0] = new_stream()
    weight, parts = torch.randn(24, DEPTH).bfloat16(), packed(24)
    for op, *args in [(ops.quantize, weight, FORMAT), (ops.dequantize, parts, FORMAT, torch.half)]:
        assert_same_bits(finished(op, *args), op(*args))

    ids, large = torch.tensor([[2, 0], [1, 2]]), torch.randn(300, DEPTH).bfloat16()
    for products, op, *args in [
        (0, ops.linear, weight[:3], parts, FORMAT, weight[0, :24]),
        (0, ops.moe_linear, weight[:2], packed(3, 16), FORMAT, ids),
        # These are too large for a fused product.
        (1, ops.linear, large, parts, FORMAT),
        (2, ops.linear, large, parts, FORMAT, weight[0, :24]),
    ]:
        assert_within_bound(finished(op, *args), op(*args).double())
        assert rocm.products.value == products


@hip.needs_device
def test_two_streams_keep_apart():
    """One stream is captured, from an op's very first call on, while the other one runs."""
    rocm, captured, live = start(), new_stream(), new_stream()
    x, other, parts = *torch.randn(2, 2, DEPTH).bfloat16(), packed(DEPTH)
    gpu_x, gpu_other, gpu_parts = on_gpu((x, other, parts))

    def on_stream(stream, x):
        rocm.streams[0] = stream
        return linear(x, gpu_parts)

    def interleaved():
        middle = on_stream(captured, gpu_x)
        aside = on_stream(live, gpu_other)
        return on_stream(captured, middle), aside

    with hip.without_races():
        (last, aside), graph = hip.capture(captured, interleaved)
    assert is_untouched(last)
    assert_within_bound(on_host(aside), linear(other, parts).double())
    for values in (x, other):
        on_host(gpu_x).copy_(values)
        with hip.without_races():
            hip.call("hipGraphLaunch", graph, live)
        assert_within_bound(on_host(last), linear(linear(values, parts), parts).double())


@hip.needs_device
def test_a_compiled_layer_replays_and_writes_in_place():
    rocm, stream = start(), new_stream()
    rocm.streams[0] = stream

    def step(x, position, cache, key, gate, up, down):
        normal = F.rms_norm(x, [DEPTH], eps=1e-6)
        cache[position] = linear(normal, key)
        return x + linear(F.silu(linear(normal, gate)) * linear(normal, up), down)

    x, cache = torch.randn(1, DEPTH).bfloat16(), torch.zeros(3, 32).bfloat16()
    args = x, torch.tensor([0]), cache, packed(32), *(packed(DEPTH) for _ in range(3))
    placed, compiled = on_gpu(args), torch.compile(step, backend="fly")
    result, graph = hip.capture(stream, lambda: compiled(*placed))
    assert is_untouched(result)
    for position in (2, 0):
        args[0].normal_(), args[1].fill_(position)
        for source, target in zip(args[:2], on_host(placed[:2]), strict=True):
            target.copy_(source)
        with hip.without_races():
            hip.call("hipGraphLaunch", graph, stream)
        assert_within_bound(on_host(result), step(*args).double())
        assert_within_bound(on_host(placed[2]), cache.double())


@hip.needs_device
def test_a_packages_op():
    start()

    def run_packaged(call):
        executable = _C.build_executable(call.description, hip.target(), [call.example()])
        stored = torch.frombuffer(bytearray(executable), dtype=torch.uint8)
        digest = hashlib.sha256(executable).hexdigest()
        return torch.ops.fly._launch_v1(digest, [*call.tensors, stored], [*call.numbers, 0])

    args = torch.randn(2, DEPTH).bfloat16(), packed(24)
    actual = finished(lambda *given: trace(linear, given, run_packaged)[0], *args)
    assert_within_bound(actual, linear(*args).double())
