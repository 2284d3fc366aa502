"""Codes of 1 to 8 bits, end to end along the last dimension."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fly_torch._formats.format import split_last

INTEGER_OF_BYTES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _in_periods(values: Tensor, period: int) -> Tensor:
    if missing := -values.shape[-1] % period:
        values = F.pad(values, (0, missing))
    return split_last(values, period)


def _shifted(values: Tensor, left: int) -> Tensor:
    return values << left if left >= 0 else values >> -left


def unpack(words: Tensor, bits: int, msb_first: bool = False) -> Tensor:
    """Every whole code, as uint8."""
    words, width = words.view(INTEGER_OF_BYTES[words.element_size()]), words.element_size() * 8
    period = _in_periods(words, math.lcm(bits, width) // width).unbind(-1)

    def piece(start: int, word: int) -> Tensor:
        """The bits of the code at `start` that lie in one word."""
        first, end = max(start, word * width), min(start + bits, (word + 1) * width)
        source, target = first - word * width, first - start
        if msb_first:
            source, target = (word + 1) * width - end, start + bits - end
        return (period[word] >> source & (1 << end - first) - 1).to(torch.uint8) << target

    def code(start: int) -> Tensor:
        first, last = start // width, (start + bits - 1) // width
        return piece(start, first) if first == last else piece(start, first) | piece(start, last)

    codes = torch.stack([code(start) for start in range(0, len(period) * width, bits)], -1)
    return codes.flatten(-2)[..., : words.shape[-1] * width // bits]


def unpack_op(
    packed: Tensor,
    bits: int,
    signed: bool = False,
    msb_first: bool = False,
    count: int | None = None,
) -> Tensor:
    """`torch.ops.fly.unpack`. Our graphs have this in its place, so that it fuses."""
    values = unpack(packed, bits, msb_first)[..., :count]
    values = (values << 8 - bits).view(torch.int8) >> 8 - bits if signed else values
    return values.clone(memory_format=torch.contiguous_format)


def pack(codes: Tensor, bits: int, msb_first: bool = False) -> Tensor:
    """Of uint8 codes that fit. The last byte is filled with zeros."""
    period = _in_periods(codes, math.lcm(bits, 8) // bits).unbind(-1)

    def byte(start: int) -> Tensor:
        result = torch.zeros_like(period[0])
        for position in range(start // bits, (start + 7) // bits + 1):
            offset = position * bits - start
            result = result | _shifted(period[position], 8 - bits - offset if msb_first else offset)
        return result

    packed = torch.stack([byte(start) for start in range(0, len(period) * bits, 8)], -1)
    return packed.flatten(-2)[..., : -(-codes.shape[-1] * bits // 8)]
