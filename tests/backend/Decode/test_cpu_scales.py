"""A CPU works out the scales of a tile together."""

import re

import pytest
import torch
from support.products import avx512_main_loop
from support.targets import ALL_TARGETS, assert_same_bits, random_bits, run

CPUS = ["cpu", *ALL_TARGETS[-2:]]


def with_exponents(x, codes, exponents):
    bits = torch.where(exponents == 0, 0x3F400000, exponents.int() << 23)
    return x @ (codes.view(len(codes), -1, 32) * bits.view(torch.float32)[..., None]).flatten(1).t()


def with_a_book_of_scales(x, codes, entries, book):
    scales = book[entries.long()] * 3
    return x @ (codes.view(len(codes), -1, 32) * scales[..., None]).flatten(1).t()


def operands():
    """Every sum is exact."""
    return torch.randint(-1, 2, (1, 1024)).float(), random_bits(8, 1024, dtype=torch.int8)


@pytest.mark.parametrize("target", CPUS)
def test_a_scale_that_is_made_from_bits_takes_no_scalar_choice(target):
    exponents = torch.tensor([0, 126, 127, 128], dtype=torch.uint8)[torch.randint(4, (8, 32))]
    args = *operands(), exponents
    assert_same_bits(run(with_exponents, *args, target=target), with_exponents(*args))
    assert not re.search(r"sete|cmov|kmov", avx512_main_loop(with_exponents, *args))


@pytest.mark.parametrize("target", CPUS)
def test_a_stored_index_is_read_and_not_taken_out_of_a_vector(target):
    args = *operands(), torch.randperm(256).byte().view(8, 32), torch.randint(-8, 8, (256,)).float()
    assert_same_bits(run(with_a_book_of_scales, *args, target=target), with_a_book_of_scales(*args))
    loop = avx512_main_loop(with_a_book_of_scales, *args)
    assert "movzbl" in loop and "vpextr" not in loop
