"""Random decodes whose codes are put together from planes of bits."""

import random

import torch
import torch.nn.functional as F

from support.targets import check, random_bits, run


def planes(packed, bits, length):
    """In each run of `length` bytes, the lowest fields come first."""
    runs = packed.unflatten(-1, (-1, length))
    return torch.stack([runs >> at & 2**bits - 1 for at in range(0, 8, bits)], -2).flatten(-3)


def random_planes(seed):
    """A decode of blocks, and the bytes of one. Its values are whole numbers that 16 bits hold."""
    draw = random.Random(seed).choice
    weights, head = draw([32, 128, 256]), draw([0, 1, 2, 2, 4, 8])
    widths = draw([(4, 1), (4, 2), (2, 1), (1, 2), (2, 2, 1), (4, 2, 1), (1, 1), (4,)])
    sizes = [weights * bits // 8 for bits in widths]
    lengths = [min(size, draw([1, 4, 16, 32, 64])) for size in sizes]
    flip, join = draw([0, 0, 1, 2]), draw([torch.bitwise_or, torch.bitwise_xor, torch.add])

    def decode(blocks, dtype):
        codes, at = None, 0
        for part, bits, length in zip(
            blocks[..., head:].split(sizes, -1), widths, lengths, strict=True
        ):
            plane = planes(part, bits, length) << at
            codes, at = plane if codes is None else join(codes, plane), at + bits
        return ((codes ^ flip).int() - 2 ** (at - 1)).to(dtype).flatten(1)

    return decode, weights, head + sum(sizes)


def assert_each_weight(decode, blocks, dtype, target):
    weight = decode(blocks, dtype)
    # Small whole numbers keep every sum exact, and a wrong weight changes nearly all of them.
    x = torch.randint(-1, 2, (16, weight.shape[1])).to(dtype)
    actual = run(lambda x, blocks: F.linear(x, decode(blocks, dtype)), x, blocks, target=target)
    assert torch.equal(actual.cpu(), (x.double() @ weight.double().t()).to(dtype))


def check_random_planes(seed, target):
    decode, weights, size = random_planes(seed)
    blocks = random_bits(16, 768 // weights, size)
    dtype = [torch.bfloat16, torch.float16, torch.float32][seed % 3]
    check(decode, blocks, dtype, target=target)
    assert_each_weight(decode, blocks, dtype, target)
