"""Calls whose length keeps changing stop compiling, and stay right."""

import functools

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch import _C, _formats
from fly_torch._frontend import planner
from support.products import assert_within_bound
from support.targets import assert_same_bits, random_bits
from torch._subclasses.fake_tensor import FakeTensorMode

ops = torch.ops.fly
WEIGHT = torch.randn(200, 128, generator=torch.Generator().manual_seed(0))


def assert_settles(count_compiled, call, expect, make, check=assert_same_bits):
    """The later lengths include round ones, and share a power of two with earlier ones."""
    for length in (*range(33, 43), 43, 48, 63, 51, 56):
        if length == 43:
            compiled, remembered = count_compiled(), len(FakeTensorMode.cache)
        args, launches = make(length), _C.launch_count()
        check(call(*args), expect(*args))
        assert _C.launch_count() > launches
    assert count_compiled() == compiled, call
    assert len(FakeTensorMode.cache) == remembered, call


def cache(rows):
    return _formats.encode("int4", WEIGHT[:rows])


def decoded(*parts):
    return _formats.decode("int4", parts, None).float()


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def close(actual, expected):
    assert (actual - expected).norm() < expected.norm() / 2**7


def linear(x, *parts):
    return ops.linear(x, parts, "int4")


def dense(x, *parts):
    return F.linear(x, decoded(*parts))


def block_sums(ids):
    return F.pad(ids, (0, -len(ids) % 128)).view(-1, 128).sum(1)


def with_tail(ids):
    return torch.cat([ids >> 1, ids[: len(ids) // 128]])


def assert_compiled_settles(count_compiled, function):
    compiled = torch.compile(function, backend="fly", dynamic=True, options={"strict": True})
    assert_settles(count_compiled, compiled, function, lambda n: [random_bits(n)])
    for length in (128, 129, 256, 300, 5):
        ids = random_bits(length)
        assert_same_bits(compiled(ids), function(ids))


def test_decodes_and_a_size_that_stays_one(count_compiled):
    settles = functools.partial(assert_settles, count_compiled)
    settles(lambda a: ops.unpack(a, 4), nibbles, lambda n: [random_bits(n)])
    settles(lambda *parts: ops.dequantize(parts, "int4", torch.float32), decoded, cache)
    assert_compiled_settles(count_compiled, block_sums)


@pytest.mark.long
def test_the_other_ops_and_a_size_that_stays_zero(count_compiled):
    settles = functools.partial(assert_settles, count_compiled)
    settles(
        lambda a: ops.unpack(a, 4, count=2 * len(a) - 1),
        lambda a: nibbles(a)[:-1],
        lambda n: [random_bits(n)],
    )
    settles(lambda a: ops.pack(nibbles(a), 4), lambda a: a, lambda n: [random_bits(n)])
    settles(
        lambda w: ops.quantize(w, "int4"), lambda w: cache(len(w)), lambda n: [WEIGHT[:n].clone()]
    )
    settles(linear, dense, lambda n: [torch.randn(2, 128, n).mT, *cache(64)], close)
    settles(linear, dense, lambda n: [torch.randn(1, 128), *cache(n)], close)
    assert_compiled_settles(count_compiled, with_tail)


def test_a_format_that_needs_its_sizes_is_traced_for_each():
    def decode(codes):
        return codes * torch.tensor([float(row % 3) for row in range(len(codes))])[:, None]

    fly_torch.register_format("every_third_row", decode)
    for rows in range(3, 16):
        codes = random_bits(rows, 8)
        assert_same_bits(ops.dequantize([codes], "every_third_row", torch.float32), decode(codes))


def test_a_changing_length_is_still_checked():
    for length in range(3, 9):
        ops.pack(torch.ones(2, 2 * length, dtype=torch.int16), 4)
    with pytest.raises(IndexError, match="does not fit"):
        ops.pack(torch.full((2, 40), 16, dtype=torch.int16), 4)


def test_the_last_tokens_of_prompts_of_any_length_share_a_kernel():
    parts = torch.ops.fly.quantize(torch.randn(47, 128), "int4")
    weight = torch.ops.fly.dequantize(parts, "int4", torch.float32).double()

    def kernels_after(strides):
        for stride in strides:
            last = torch.randn(3, stride)[:, None, -128:]
            assert_within_bound(
                torch.ops.fly.linear(last, parts, "int4"), last.double() @ weight.t()
            )
        return len(_C.products_built("cpu"))

    before = kernels_after([])
    assert kernels_after(range(256, 4096, 128)) == before + 1
    # These rows are not aligned, which that kernel must not be given.
    assert kernels_after([260]) == before + 2


def test_other_rows_of_a_layer_are_not_traced_again(monkeypatch):
    parts, traces, record = cache(53), [], planner._record
    monkeypatch.setattr(planner, "_record", lambda *args: traces.append(args[0]) or record(*args))
    # The first has as many rows as the weight.
    for leading in [(53,), (7,), (2, 1, 5), (1, 300)]:
        x, ids = torch.randn(*leading, 128), torch.randint(53, leading)
        assert_within_bound(linear(x, *parts), dense(x, *parts).double(), torch.bfloat16)
        assert linear(x, *parts).is_contiguous()
        rows = ops._embedding(ids, parts, "int4", torch.float32, None)
        assert_same_bits(rows, decoded(*parts)[ids])
    assert traces == ["linear", "_embedding"]
    x = torch.randn(128, 9).t()
    assert_within_bound(linear(x, *parts), dense(x, *parts).double(), torch.bfloat16)
