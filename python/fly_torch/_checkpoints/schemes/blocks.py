"""Codes along the rows, with a scale for each block: what most libraries store, by other names."""

import math

import torch
from torch import Tensor

from fly_torch._checkpoints.schemes.layer import Found, Layer
from fly_torch._checkpoints.schemes.settings import unsupported
from fly_torch._formats.float8 import BLOCK
from fly_torch._formats.format import FLOATS, describe
from fly_torch._formats.microscaling import E4M3, E8M0

# The rows and the columns that share a scale. -1 stands for all of them.
Block = tuple[int, int]
TENSOR, ROW, MX = (-1, -1), (1, -1), (1, 32)
_FP4 = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def _sizes(layer: Layer, block: Block) -> Block:
    height, width = (
        side if size == -1 else min(size, side)
        for size, side in zip(block, layer.shape[-2:], strict=True)
    )
    return height, width


def grid(layer: Layer, suffix: str, block: Block, *dtypes: torch.dtype) -> Tensor:
    """A value for each block, as [..., rows, columns]. Writers add and drop dimensions of 1."""
    values, (height, width) = layer.take(suffix, *dtypes), _sizes(layer, block)
    wanted = (*layer.experts, -(-layer.rows // height), -(-layer.depth // width))
    if block == TENSOR and values.numel() == 1:
        return values.reshape(()).expand(wanted)
    is_alike = [each for each in wanted if each != 1] == list(values.squeeze().shape)
    if values.shape != wanted and (values.ndim == len(wanted) or not is_alike):
        raise ValueError(
            f"by the settings' strategy, group_size or block size, {suffix[1:]} has the shape "
            f"{list(wanted)}, a value for each {height} x {width}, but got {describe(values)}"
        )
    return values.reshape(wanted)


def split_blocks(layer: Layer, values: Tensor, block: Block, smaller: Block) -> Tensor:
    """The same values for smaller blocks, which divide these."""
    sides = zip((-2, -1), _sizes(layer, block), smaller, strict=True)
    for dim, size, part in sides:
        if size != part:
            count = -(-layer.shape[dim] // part)
            values = values.repeat_interleave(size // part, dim).narrow(dim, 0, count)
    return values


def by_groups(layer: Layer, values: Tensor, block: Block) -> Tensor:
    """For each row, in groups that divide it."""
    return split_blocks(layer, values, block, (1, math.gcd(_sizes(layer, block)[1], layer.depth)))


def float8(layer: Layer, weight: Tensor, suffix: str, block: Block) -> Found:
    scales = grid(layer, suffix, block, *FLOATS, torch.uint8, E8M0)
    if scales.element_size() == 1:
        if block == MX and weight.dtype != torch.float8_e4m3fnuz and layer.depth % 32 == 0:
            return f"mxfp8_{'e4m3' if weight.dtype == E4M3 else 'e5m2'}", [weight, scales]
        scales = scales.view(E8M0)
    if block == (BLOCK, BLOCK):
        return "fly.fp8_block", [weight, scales]
    height, width = _sizes(layer, block)
    even = math.gcd(height, layer.rows), math.gcd(width, layer.depth)
    return "fly.fp8", [weight, split_blocks(layer, scales, block, even)]


def int8(layer: Layer, weight: Tensor, suffix: str, block: Block, zeros: Tensor | None) -> Found:
    """Of `int8` codes, whatever their range, and zero points that `grid` gave."""
    groups = [grid(layer, suffix, block, *FLOATS)]
    if zeros is not None and zeros.any():
        if not torch.equal(zeros.to(torch.int8).to(zeros.dtype), zeros):
            raise ValueError("expected zero points that are whole numbers from -128 to 127")
        groups.append(zeros.to(torch.int8))
    return "int8", [weight, *(by_groups(layer, each, block) for each in groups)]


def mx(layer: Layer, format: str, codes: str, scales: str) -> Found:
    """Of 4 or 6 bits."""
    packed = layer.codes(codes, *_FP4, bits=int(format[4])).view(torch.uint8)
    return format, [packed, grid(layer, scales, MX, torch.uint8, E8M0)]


def nvfp4(
    layer: Layer, format: str, group_size: int, codes: str, scales: str, overall: str | None
) -> Found:
    if group_size < 1 or group_size % 16:
        raise unsupported("NVFP4's group_size", group_size, [16, 32])
    packed, block = layer.codes(codes, *_FP4, bits=4).view(torch.uint8), (1, group_size)
    factors = split_blocks(layer, grid(layer, scales, block, E4M3), block, (1, 16))
    whole = grid(layer, overall, TENSOR, *FLOATS)[..., 0, 0] if overall else torch.ones(())
    return format, [packed, factors, whole.float()]


def no_zero_point(layer: Layer, suffix: str) -> None:
    """Some writers store zeros where the codes need no zero point."""
    if layer.has(suffix) and layer.take(suffix).float().any():
        raise ValueError(f"by the settings it is symmetric, but its {suffix[1:]} is not 0")
