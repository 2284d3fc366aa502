"""The integer ops, and the values at which they go wrong."""

import torch

from support.oracle import Oracle
from support.targets import assert_same_bits, run

NAMES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", "")]
INTEGERS = [getattr(torch, name) for name in NAMES]


def edge_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True] * 16)
    if dtype.itemsize == 1:
        return torch.arange(256).to(dtype)
    bits, edges = dtype.itemsize * 8, [0, 1, 0x7F, 0x80, 0x87, 0xC0, 0xFE, 0xFF]
    high = [edge << bits - 8 for edge in edges]
    values = [*edges, *high, *(each + 2 ** (bits - 8) - 1 for each in high), 3, 7, bits - 1, bits]
    return torch.tensor(values, dtype=torch.uint64).to(dtype)


def check_with_oracle(function, *args, target, **options):
    with Oracle():
        expected = function(*args)
    assert_same_bits(run(function, *args, target=target, **options), expected)


def binary_ops(a, b):
    return (
        *(a + b, a - b, a * b, a & b, a | b, a ^ b, a << b, a >> b),
        *(a == b, a != b, a < b, a <= b, a > b, a >= b, a.logical_and(b), a.logical_xor(b)),
        *(a.minimum(b), a.maximum(b), torch.where(a > b, b, a), a / b),
    )


def divisions(a, b):
    return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")
