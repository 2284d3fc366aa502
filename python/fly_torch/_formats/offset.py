"""Evenly spaced codes whose zero lies between two of them: HQQ's, and torchao's of 4 bits."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fly_torch._formats.bits import unpack
from fly_torch._formats.format import FLOATS, Format, Share, describe, expect, split_last


def _decode_hqq(bits: int, packed: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """The flattened weight is laid out as a matrix, over which the scales broadcast."""
    expect("packed", packed, torch.uint8)
    codes, experts = unpack(packed, bits), packed.shape[:-2]
    count, (rows, columns) = codes.shape[-2] * codes.shape[-1], scale.shape[-2:]
    if min(rows, columns) != 1 or count % (rows * columns):
        raise ValueError(
            f"expected a row or a column of scales that divides {count} values, "
            f"but got {describe(scale)}"
        )
    expect("scale", scale, *FLOATS, shape=(*experts, rows, columns))
    expect("zero", zero, scale.dtype, shape=scale.shape)
    grid = codes.reshape(*experts, *((rows, -1) if columns == 1 else (-1, columns)))
    return ((grid.to(scale.dtype) - zero) * scale).reshape(codes.shape)


def _shard_hqq(parts: Sequence[Tensor], share: Share) -> list[Tensor]:
    packed, *groups = parts
    pieces = [share.of(each.view(len(packed), -1), share.dim).reshape(-1, 1) for each in groups]
    return [share.of(packed, share.dim), *pieces]


def _decode_torchao(
    packed: Tensor, scales: Tensor, offsets: Tensor, input_scale: Tensor | None = None
) -> Tensor:
    expect("packed", packed, torch.uint8)
    codes = (unpack(packed, 4) ^ 8).int() - 8
    expect("scales", scales, *FLOATS, shape=(*codes.shape[:-1], scales.shape[-1]))
    expect("offsets", offsets, scales.dtype, shape=scales.shape)
    depth, groups = codes.shape[-1], scales.shape[-1]
    if not groups or depth % groups:
        raise ValueError(f"expected groups that divide the {depth} columns, but got {groups}")
    values = split_last(codes, depth // groups) * scales.float()[..., None]
    weight = (values + offsets.float()[..., None]).flatten(-2)
    if input_scale is None:
        return weight
    expect("input_scale", input_scale, *FLOATS, shape=(*codes.shape[:-2], 1, depth))
    return weight * input_scale.float()


FORMATS = {
    **{
        f"fly.hqq_int{bits}": Format(functools.partial(_decode_hqq, bits), shard=_shard_hqq)
        for bits in (1, 2, 3, 4, 8)
    },
    "fly.torchao_int4": Format(_decode_torchao),
}
