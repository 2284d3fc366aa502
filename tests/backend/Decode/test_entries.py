"""Code books whose entries hold several weights, with their signs elsewhere."""

import random
import re

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from support.planes import assert_each_weight, planes
from support.targets import MAIN_TARGETS, check, random_bits

pytestmark = pytest.mark.sampled


def _reversed_masks(signs):
    masks = torch.tensor([128 >> at for at in range(8)], dtype=torch.uint8, device=signs.device)
    return (signs[..., None] & masks).flatten(-2) != 0


CONDITIONS = {
    "none": None,
    "stored": lambda signs: planes(signs, 1, 1) == 0,
    "worked out": lambda signs: planes(signs ^ signs >> 3, 1, 1) != 0,
    "reversed": _reversed_masks,
    "no bits": lambda signs: planes(signs, 1, 1) + planes(signs * 3, 1, 1) == 1,
}
RANGES = [(-1, 1), (0, 127), (-64, 63), (-127, -3), (-128, -100), (-100, 100)]


def code_book(pieces, span, condition, negates_first=False):
    """A decode of blocks of 32 weights, and the bytes of one."""
    book = torch.randint(span[0], span[1] + 1, (256, pieces), dtype=torch.int8)
    book[0, :2] = torch.tensor(span)
    entries = book.view(torch.int64 if pieces == 8 else torch.int32).flatten().tolist()

    def decode(blocks, dtype):
        table = torch.tensor(
            entries, dtype=torch.int64 if pieces == 8 else torch.int32, device=blocks.device
        )
        points = table[blocks[..., 4:].long()].view(torch.int8)
        if CONDITIONS[condition]:
            sides = (-points, points) if negates_first else (points, -points)
            points = torch.where(CONDITIONS[condition](blocks[..., :4]), *sides)
        return points.float().to(dtype).flatten(1)

    return decode, 4 + 32 // pieces


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("span", RANGES)
def test_each_weight(span, condition, target):
    draw = random.Random(repr((span, condition))).choice
    decode, size = code_book(draw([4, 8]), span, condition, draw([False, True]))
    blocks, dtype = random_bits(16, 16, size), draw([torch.bfloat16, torch.float16])
    check(decode, blocks, dtype, target=target)
    assert_each_weight(decode, blocks, dtype, target)


@pytest.mark.parametrize("pieces", [4, 8])
@pytest.mark.parametrize("condition", [each for each in CONDITIONS if each != "no bits"])
def test_no_weight_is_converted_by_itself(condition, pieces):
    decode, size = code_book(pieces, (1, 62), condition)
    (kernel,) = fly_torch.explain(
        lambda x, blocks: F.linear(x, decode(blocks, x.dtype)),
        torch.ones(1, 1024).bfloat16(),
        random_bits(64, 32, size),
        target="sm_90",
    ).kernels
    weights = 8 * kernel.asm.count("mma.sync")
    assert len(re.findall(r"\t(selp|neg|prmt|cvt)\.", kernel.asm)) < weights
