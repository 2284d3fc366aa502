"""Every integer op on every pair of 8-bit values, and on values around the sign bit of the rest."""

import pytest
import torch
from support.integers import INTEGERS, NAMES, binary_ops, check_with_oracle, divisions, edge_values
from support.oracle import Oracle
from support.targets import MAIN_TARGETS, assert_same_bits, check, place, run

pytestmark = pytest.mark.sampled
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT8S = [
    getattr(torch, f"float8_{name}")
    for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
]


def all_pairs(left, right=None):
    return edge_values(left)[:, None], edge_values(right or left)[None, :]


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("dtype", INTEGERS, ids=NAMES)
class TestEachDtype:
    def test_binary(self, dtype, target):
        check_with_oracle(binary_ops, *all_pairs(dtype), target=target)

    def test_divisions(self, dtype, target):
        a, b = (each.contiguous() for each in torch.broadcast_tensors(*all_pairs(dtype)))
        with Oracle():
            overflows = (a == torch.iinfo(dtype).min) & (b == -1) & dtype.is_signed
            b = b.masked_fill((b == 0) | overflows, 1)
        check_with_oracle(divisions, a, b, target=target)

    def test_unary_and_casts(self, dtype, target):
        def function(a):
            casts = [a.to(other) for other in (torch.bool, *INTEGERS, *FLOATS) if other != dtype]
            return -a, ~a, a.abs(), a.sign(), a.clamp(5, 100), a.logical_not(), *casts

        check_with_oracle(function, edge_values(dtype), target=target)

    def test_literals_take_the_type_of_the_op(self, dtype, target):
        def function(a):
            return a // 3, a % 7, a < 300, a > -1, a >> 257, (a & 15) - 8, a + 2**31, 5 - a, a * -3

        check_with_oracle(function, edge_values(dtype), target=target)

    def test_reductions(self, dtype, target):
        def function(a):
            return a.sum(1), a.amin(1), a.amax(1), a.argmin(1), a.argmax(1), a.any(1), a.all(1)

        values = edge_values(dtype).view(getattr(torch, str(dtype)[6:].lstrip("u")))
        ties = values[torch.randint(len(values), (5, 2111))].view(dtype)
        check_with_oracle(function, ties, target=target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
class TestMixtures:
    @pytest.mark.parametrize(
        "dtypes",
        [(torch.uint8, torch.int8), (torch.int32, torch.uint8), (torch.int8, torch.int64)],
        ids=str,
    )
    def test_promotion(self, dtypes, target):
        check(binary_ops, *all_pairs(*dtypes), target=target)

    def test_bools_are_the_unsigned_zero_and_one(self, target):
        def function(a, b):
            return a + b, a * b, a > b, a <= b, a.maximum(b), a.int() - b.int(), (a ^ b) * 1.5

        check(function, *all_pairs(torch.bool), target=target)

    def test_one_constant_serves_a_signed_and_an_unsigned_op(self, target):
        def function(a):
            signed = a.view(torch.int8)
            return a // 0xF0, signed // -16, a > 0xF0, signed > -16, a >> 3, signed >> 3

        check(function, edge_values(torch.uint8), target=target)

    def test_zero_dim_tensors_promote_less(self, target):
        def function(a, wide, real):
            return a + wide, a < wide, a * real, a.bfloat16() * real, a.half() + real

        args = edge_values(torch.uint8), torch.tensor(2**31 + 300), torch.tensor(0.1).double()
        check(function, *args, target=target)

    def test_float_scalars_round_as_on_the_device(self, target):
        def function(a):
            halves = a.bfloat16(), a.half(), a.float()
            return [op for x in halves for op in (x * 0.1, x / 1e-3, x + 0.7, 0.3 - x, x > 2.01)]

        check(function, edge_values(torch.int8), target=target)

    def test_smallest_over_minus_one_wraps(self, target):
        smallest = torch.full((40,), -(2**31), dtype=torch.int32)
        results = run(divisions, smallest, torch.full_like(smallest, -1), target=target)
        assert_same_bits(results, (smallest, smallest * 0, smallest * 0, smallest))

    def test_floats_saturate_into_integers(self, target):
        def function(x):
            return x.int(), x.long(), x.to(torch.uint8), x.to(torch.uint64)

        values = torch.tensor([float("nan"), 1e30, -1e30, -1.9, 255.9, 2.0**63])
        int32, int64, uint8, uint64 = (
            each.tolist() for each in run(function, values, target=target)
        )
        assert int32 == [0, 2**31 - 1, -(2**31), -1, 255, 2**31 - 1]
        assert int64 == [0, 2**63 - 1, -(2**63), -1, 255, 2**63 - 1]
        assert (uint8[3:5], uint64[4:]) == ([255, 255], [255, 2**63])

    @pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
    def test_float8(self, dtype, target):
        check(lambda x: (x.float(), x.half()), torch.arange(256).byte().view(dtype), target=target)
        every_half = torch.arange(-(2**15), 2**15).short()
        reals = torch.cat([every_half.view(torch.bfloat16), every_half.view(torch.float16)]).float()
        check(lambda x: x.to(dtype), torch.cat([reals, reals * 1.0001]), target=target)

    def test_the_lowest_int16_negates_to_itself(self, target):
        values = torch.tensor([-32768, -32767, -1, 0, 5, 32767, -32768, 9], dtype=torch.int16)
        check(lambda a: (-a >> 4, (-a).int(), a.abs().float()), values, target=target)

    def test_a_symbolic_size_of_one_is_broadcast(self, target):
        values = torch.tensor([[3, 200, 128, 255]], dtype=torch.uint8)
        check(lambda a: a.view(torch.int32) + a, values, target=target, dynamic=True)
        check(lambda a: (a | 1).view(torch.int32) + a, values, target=target, dynamic=True)

    def test_long_reductions_take_two_kernels(self, target):
        def function(a):
            signed = a.view(torch.int8) >> 1
            return signed.sum(), signed.amin(), (signed > 63).any()

        for length in (1 << 18, 262147):
            values = torch.randint(256, (length,), dtype=torch.uint8)
            check(function, values, target=target, kernels=None)
            check(lambda a: (a >> 1).argmax(), values, target=target, kernels=None)
        check(lambda a: (a >> 1).sum(), values[:-3].view(4, -1), target=target, kernels=2)


def quantize_int4(weight):
    groups = weight.float().unflatten(-1, (-1, 128))
    scale = groups.abs().amax(-1, keepdim=True) / 7
    codes = ((groups / scale).round().clamp(-8, 7) + 8).to(torch.uint8).flatten(-2)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scale.squeeze(-1).bfloat16()


def quantize_mxfp4(weight):
    blocks = weight.float().unflatten(-1, (-1, 32))
    exponent = ((blocks.abs().amax(-1).view(torch.int32) >> 23) - 2).clamp(0, 254)
    scaled = torch.ldexp(blocks, 127 - exponent[..., None])
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0], device=weight.device)
    codes = (torch.bucketize(scaled.abs(), midpoints) | scaled.signbit() * 8).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, exponent.to(torch.uint8)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("quantize", [quantize_int4, quantize_mxfp4])
def test_a_quantiser_is_two_kernels(quantize, target):
    check(quantize, torch.randn(19, 384).bfloat16(), target=target, kernels=2)


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_a_float_sum_accumulates_in_float32_at_least(target):
    codes = torch.randint(256, (3, 5000), dtype=torch.uint8)
    total = run(lambda a: (a.bfloat16() * 0.5).sum(1), codes, target=target)
    assert_same_bits(total, place((codes.double() * 0.5).sum(1).bfloat16(), target))
