"""Which calls the executables of a package serve."""

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from support.packages import packaged
from support.products import assert_within_bound
from support.targets import DEVICES, assert_same_bits, random_bits
from torch.export import Dim


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).float()


def linear(x, packed):
    return F.linear(x, nibbles(packed).to(x.dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_an_inner_size_may_be_dynamic(device):
    graph = packaged(nibbles, [random_bits(4, 6).to(device)], [{0: Dim("rows"), 1: Dim("bytes")}])
    for shape in [(4, 6), (1, 1), (1, 777), (333, 1), (201, 1031), (0, 5), (5, 0)]:
        packed = random_bits(*shape).to(device)
        assert_same_bits(graph(packed), nibbles(packed))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("most", "batches"),
    [
        ([None], [[1], [3], [64], [65], [257], [5001]]),
        ([6, 50], [[1, 1], [1, 9], [5, 1], [3, 5], [5, 41], [6, 50]]),
    ],
    ids=["unbounded", "two sizes"],
)
def test_every_batch_of_a_product_runs(most, batches, device):
    packed, x = random_bits(16, 32).to(device), torch.randn(*[4, 7][: len(most)], 64, device=device)
    dynamic = {dim: Dim(f"size{dim}", max=each) for dim, each in enumerate(most)}
    graph = packaged(linear, [x, packed], [dynamic, None])
    for batch in batches:
        x = torch.randn(*batch, 64, device=device)
        assert_within_bound(*graph(x, packed), linear(x.double(), packed))


@pytest.mark.parametrize("device", DEVICES)
def test_the_direct_ops(device):
    def every_op(x, weight, ids):
        parts = torch.ops.fly.quantize(weight, "gguf_q4_0")
        packed = torch.ops.fly.pack(ids[:, None].expand(-1, 8), 2)
        return (
            torch.ops.fly.moe_linear(x, parts, "gguf_q4_0", ids),
            torch.ops.fly.dequantize(parts, "gguf_q4_0", torch.float16),
            packed,
            torch.ops.fly.unpack(packed, 4),
        )

    def arguments(batch):
        args = torch.randn(batch, 64), torch.randn(4, 16, 64), torch.randint(4, (batch,))
        return [each.to(device) for each in args]

    batch = {0: Dim("batch", max=20)}
    graph = packaged(every_op, arguments(3), [batch, None, batch])
    for args in map(arguments, (1, 2, 19)):
        (product, *actual), (near, *expected) = graph(*args), every_op(*args)
        assert_within_bound(product, near.double())
        assert_same_bits(actual, expected)


def test_other_strides_are_refused():
    graph = packaged(nibbles, [random_bits(4, 8)], [None])
    with pytest.raises(RuntimeError, match=r"no kernel was compiled for .*uint8\[4, 8\]"):
        graph(random_bits(8, 4).T)


def test_the_kernels_of_one_call_are_few_and_limited():
    def spread(packed):
        return (packed >> 4)[:, None].expand(-1, packed.shape[0] // 1000 + 1) + 1

    graph = packaged(spread, [random_bits(5)], [{0: Dim.DYNAMIC}])
    for packed in map(random_bits, (2, 5, 500, 999)):
        assert_same_bits(graph(packed), spread(packed))
    # Each size may be 1, which doubles the kernels.
    sizes = {dim: Dim(f"size{dim}", min=1, max=2 + dim) for dim in range(8)}
    with pytest.raises(RuntimeError, match=r"over 128 kernels.*\n  File "):
        packaged(lambda packed: packed >> 4, [random_bits(*[2] * 8)], [sizes])


def test_an_option_that_would_leave_the_kernels_out_is_refused():
    exported = torch.export.export(torch.nn.Identity(), (random_bits(2),))
    configs = {"aot_inductor.package_constants_in_so": False}
    with pytest.raises(ValueError, match="package_constants_in_so"):
        fly_torch.compile_and_package(exported, inductor_configs=configs)
