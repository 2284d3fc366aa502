"""Faults, the edges of memory, and very large tensors and regions."""

import ctypes
import mmap

import pytest
import torch
from fly_torch._frontend.calls import Call, is_kernel_call
from fly_torch._frontend.rewrite import rewrite_graph
from fly_torch._frontend.trace import run_natively, trace
from fly_torch._tools.workloads import WORKLOADS
from support.kernels import run_python
from support.simulator import SimulatedFaultError
from support.targets import (
    DEVICES,
    assert_same_bits,
    check,
    launches_during,
    needs_gpu,
    random_bits,
    run,
)
from torch.fx.experimental.proxy_tensor import make_fx

MAX_KERNEL_OPS = 5000


def compile_fly(function):
    return torch.compile(function, backend="fly", options={"strict": True})


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.uint64], ids=str)
@pytest.mark.parametrize("divide", [lambda a, b: a // b, lambda a, b: a % b, torch.fmod])
def test_division_by_zero(divide, dtype):
    compiled, ones = compile_fly(divide), torch.ones(1 << 18, dtype=dtype)
    divisors = ones.clone()
    divisors[-77] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(ones, divisors)
    assert compiled(ones, ones).shape == ones.shape


@pytest.mark.parametrize("bad", [16, -17, 2**32, -(2**63)])
def test_index_out_of_range(bad):
    def function(table, codes):
        return table[codes]

    table, codes = torch.randn(16), torch.randint(-16, 16, (500,))
    check(function, table, codes)
    codes[321] = bad
    with pytest.raises(IndexError, match="out of range"):
        compile_fly(function)(table, codes)
    for chip in ("gfx942", "sm_90"):
        with pytest.raises(SimulatedFaultError, match="trapped"):
            run(function, table, codes, target=chip)


@needs_gpu
def test_index_out_of_range_on_a_gpu_is_an_assertion():
    output = run_python("""
        import torch
        lookup = torch.compile(lambda table, codes: table[codes], backend="fly")
        try:
            lookup(torch.ones(4).cuda(), torch.tensor([1, 4]).cuda()).cpu()
        except RuntimeError as error:
            print(error)
    """)
    assert "index out of range" in output
    assert "device-side assert" in output


def test_a_promotion_that_eager_refuses_is_refused():
    with pytest.raises(Exception, match=r"(?is)promot.*uint32"):
        compile_fly(lambda a, b: a + b)(torch.ones(3, dtype=torch.uint32), torch.ones(3).long())


def test_an_op_checks_its_tensors():
    calls = []
    trace(lambda a: a >> 1, [random_bits(8)], lambda call: calls.append(call) or run_natively(call))
    description = calls[0].description
    with pytest.raises(RuntimeError, match=r"should be uint8\[8\], but is int8\[7\]"):
        run_natively(Call(description, [random_bits(7, dtype=torch.int8)], []))
    with pytest.raises(RuntimeError, match="damaged"):
        run_natively(Call("0" * 32 + description[32:], calls[0].tensors, []))
    if torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="wrong device"):
            run_natively(Call(description, [random_bits(8).cuda()], []))


def beside_guard_page(tensor, at_end):
    """A copy that ends where an unreadable page begins, or begins where one ends."""
    page, length = mmap.PAGESIZE, tensor.nbytes
    room = -(-length // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for guard in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + guard), page, 0) == 0
    start = page + (room - length if at_end else 0)
    return memory[start : start + length].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("at_end", [False, True])
def test_no_byte_outside_a_tensor_is_read(at_end):
    for make, decode in WORKLOADS.values():
        check(decode, *(beside_guard_page(part, at_end) for part in make(3, 768, "cpu")))

    def ragged(a):
        return torch.cat([a[:, 1::3], a.flip(1) >> 4, a[:, -2:].repeat(1, 9)], 1) + 1

    for length in (17, 66, 211):
        check(ragged, beside_guard_page(random_bits(5, length), at_end))


@pytest.mark.parametrize("device", DEVICES)
def test_past_two_to_the_31_elements_and_4_gib(device):
    def unpack(packed):
        return torch.stack([packed & 15, packed >> 4], -1).flatten() + 1

    def sample(unpacked):
        return unpacked[5 :: 2**20 + 1].int()

    period = random_bits(2**20 + 7).to(device)
    packed = period.repeat(2**11)
    unpacked = run(unpack, packed)
    assert packed.numel() > 2**31
    assert unpacked.nbytes > 4 << 30
    expected = unpack(period)
    assert all(torch.equal(row, expected) for row in unpacked.view(2**11, -1))
    assert_same_bits(run(sample, unpacked), sample(unpacked))


def kernels_of(function, *args):
    """Skips Dynamo, which is far slower than we are on a long function."""
    module = make_fx(function, tracing_mode="fake")(*args)
    assert not rewrite_graph(module.graph, strict=True)
    module.recompile()
    assert_same_bits(module(*args), function(*args))
    return sum(is_kernel_call(node.target) for node in module.graph.nodes)


@pytest.mark.parametrize(("ops", "kernels"), [(MAX_KERNEL_OPS - 2, 1), (MAX_KERNEL_OPS + 99, 2)])
def test_a_region_is_split_past_its_size_limit(ops, kernels):
    def chain(a):
        for step in range(ops // 3):
            a = (a >> 3) ^ (a + step)
        return a

    assert kernels_of(chain, random_bits(40, dtype=torch.int32)) == kernels


def test_nested_joins_do_not_double_the_work():
    def shuffle(a):
        for step in range(40):
            a = torch.cat([a[step + 1 :], a[: step + 1] + 1])
        return a

    assert 1 < kernels_of(shuffle, random_bits(64)) < 10


def test_a_join_of_too_many_tensors_is_left_with_a_reason():
    pieces = [random_bits(2) for _ in range(401)]
    module = make_fx(lambda pieces: torch.cat(pieces) >> 1, tracing_mode="fake")(pieces)
    (fallback,) = rewrite_graph(module.graph, strict=False)
    assert (fallback.op, "over 400 arguments" in fallback.reason) == ("aten.cat.default", True)


def test_sizes_that_are_no_affine_formula():
    def function(a, b):
        chosen = a[a > 99]
        padding = a.new_ones(torch.sym_max(a.shape[0], b.shape[0]))
        return torch.cat([torch.ops.fly.unpack(chosen[:, None], 4).flatten(), padding]) + 1

    compiled = torch.compile(function, backend="fly", dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for sizes in ((9, 5), (4, 30)):
            args = [random_bits(size) for size in sizes]
            actual, launches = launches_during(lambda: compiled(*args))  # noqa: B023
            assert_same_bits(actual, function(*args))
            assert launches == 2
