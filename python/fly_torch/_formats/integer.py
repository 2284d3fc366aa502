"""Evenly spaced codes: compressed-tensors, GPTQ, AWQ and BitNet."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fly_torch._formats.bits import pack, unpack
from fly_torch._formats.format import (
    FLOATS,
    Format,
    Share,
    divide,
    expect,
    one_for_each_weight,
    split_last,
)

_INDICES = (torch.int32, torch.int64)


def int_format(bits: int) -> str:
    return f"int{bits}" if bits in (4, 8) else f"fly.int{bits}"


def _scale_groups(
    codes: Tensor, zeros: Tensor | int, scales: Tensor, g_idx: Tensor | None
) -> Tensor:
    """Of codes [..., N, K], with zeros and scales [..., N, groups]."""
    depth, groups = codes.shape[-1], scales.shape[-1]
    if g_idx is not None:
        expect("g_idx", g_idx, *_INDICES, shape=(*codes.shape[:-2], depth))
    elif not groups or depth % groups:
        raise ValueError(f"expected groups that divide the {depth} columns, but got {groups}")

    def spread(values: Tensor) -> Tensor:
        if g_idx is None:
            return values.repeat_interleave(depth // groups, -1)
        return values.gather(-1, g_idx.long()[..., None, :].expand(codes.shape))

    offsets = zeros if isinstance(zeros, int) else spread(zeros).int()
    return (codes.int() - offsets).to(scales.dtype) * spread(scales)


def _decode_int(
    bits: int,
    packed: Tensor,
    scales: Tensor,
    zero_point: Tensor | None = None,
    g_idx: Tensor | None = None,
    shape: Sequence[int] | None = None,
) -> Tensor:
    expect("packed", packed, torch.int32, *[torch.int8] * (bits == 8))
    if g_idx is None and zero_point is not None and zero_point.ndim < packed.ndim:
        zero_point, g_idx = None, zero_point
    is_packed, rows = packed.dtype == torch.int32, packed.shape[:-1]
    codes = unpack(packed, bits) if is_packed else packed
    # The last word of a row may be partly empty.
    if shape and is_packed and 0 < (codes.shape[-1] - shape[-1]) * bits < 32:
        codes = codes[..., : shape[-1]]
    if scales.ndim < packed.ndim or scales.numel() == 1:
        scales = one_for_each_weight("scales", scales, rows[:-1], *FLOATS).expand(*rows, 1)
    expect("scales", scales, *FLOATS, shape=(*rows, scales.shape[-1]))
    if zero_point is None:
        return _scale_groups(codes, is_packed << bits - 1, scales, g_idx)
    height = -(-rows[-1] * bits // 32) if is_packed else rows[-1]
    expect("zero_point", zero_point, packed.dtype, shape=(*rows[:-1], height, scales.shape[-1]))
    zeros = unpack(zero_point.mT, bits)[..., : rows[-1]].mT if is_packed else zero_point
    return _scale_groups(codes, zeros, scales, g_idx)


def _encode_int(bits: int, weight: Tensor) -> list[Tensor]:
    depth, half = weight.shape[-1], 1 << bits - 1
    split_last(weight, 4 if bits == 8 else 32)
    size = depth if bits == 8 else next(each for each in (128, 64, 32) if depth % each == 0)
    groups = split_last(weight.float(), size)
    limits = torch.finfo(weight.dtype)
    # At the low end the largest code must still reach, and at the high end it must not overflow.
    scales = divide(groups.abs().amax(-1), half - 0.5)
    scales = torch.where(scales.isinf(), torch.nan, scales)
    scales = scales.clamp(limits.tiny, limits.max / half).to(weight.dtype)
    codes = (groups / scales[..., None]).round().clamp(-half, half - 1) + half
    return [pack(codes.flatten(-2).to(torch.uint8), bits).view(torch.int32), scales]


def _shard_groups(transposed: bool, parts: Sequence[Tensor], share: Share) -> list[Tensor]:
    dim = share.dim ^ transposed
    packed, *others = parts
    if share.dim == 1 and parts[-1].ndim == 1 and parts[-1].dtype in _INDICES:
        # Any column may be in any group.
        return [share.of(packed, dim), *others[:-1], share.of(parts[-1], 0)]
    return [part if part.ndim < 2 else share.of(part, dim) for part in parts]


def _expect_columns(qweight: Tensor, qzeros: Tensor, scales: Tensor, bits: int, n: int) -> None:
    expect("qweight", qweight, torch.int32)
    groups = (*qweight.shape[:-2], scales.shape[-2])
    expect("scales", scales, *FLOATS, shape=(*groups, n))
    expect("qzeros", qzeros, torch.int32, shape=(*groups, -(-n * bits // 32)))


def gptq_zeros(stored: Tensor, bits: int, version: int) -> Tensor:
    """Version 1 stores one less than a zero point, modulo 2^bits."""
    return stored + (version == 1) & (1 << bits) - 1


def _decode_gptq(
    bits: int,
    version: int,
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
) -> Tensor:
    _expect_columns(qweight, qzeros, scales, bits, qweight.shape[-1])
    zeros = gptq_zeros(unpack(qzeros, bits)[..., : qweight.shape[-1]], bits, version)
    return _scale_groups(unpack(qweight.mT, bits), zeros.mT, scales.mT, g_idx)


def _decode_gptq_table(
    bits: int, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None = None
) -> Tensor:
    """GPTQModel packs an embedding as a layer with an input for each token."""
    return _decode_gptq(bits, 2, qweight, qzeros, scales, g_idx).mT


def awq_columns(codes: Tensor) -> Tensor:
    """A word has its four even columns, and then its four odd ones."""
    return torch.unflatten(codes, -1, (codes.shape[-1] // 8, 2, 4)).mT.flatten(-3)


def _decode_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Tensor:
    _expect_columns(qweight, qzeros, scales, 4, qweight.shape[-1] * 8)
    codes, zeros = (awq_columns(unpack(words, 4)).mT for words in (qweight, qzeros))
    return _scale_groups(codes, zeros, scales.mT, None)


def _ternary_codes(weight: Tensor) -> Tensor:
    """Each pair of bits has a quarter of the rows."""
    return torch.cat([weight >> shift & 3 for shift in (0, 2, 4, 6)], -2)


def pack_ternary(codes: Tensor) -> Tensor:
    quarters = split_last(codes.mT, 4).flatten(-2).mT.chunk(4)
    return quarters[0] | quarters[1] << 2 | quarters[2] << 4 | quarters[3] << 6


def _decode_bitnet(weight: Tensor, scale: Tensor) -> Tensor:
    expect("weight", weight, torch.uint8)
    scale = one_for_each_weight("scale", scale, weight.shape[:-2], *FLOATS)
    return (_ternary_codes(weight).int() - 1).to(scale.dtype) * scale


def _shard_bitnet(parts: Sequence[Tensor], share: Share) -> list[Tensor]:
    return [pack_ternary(share.of(_ternary_codes(parts[0]), share.dim)), parts[1]]


_by_rows, _by_columns = (functools.partial(_shard_groups, each) for each in (False, True))
FORMATS = {
    **{
        int_format(bits): Format(
            functools.partial(_decode_int, bits),
            # Rounding to nearest leaves too little of a weight in fewer bits.
            functools.partial(_encode_int, bits) if bits >= 4 else None,
            _by_rows,
        )
        for bits in (4, 8, 1, 2, 3, 5, 6, 7)
    },
    **{
        f"{name}_int{bits}": Format(
            functools.partial(_decode_gptq, bits, version), shard=_by_columns
        )
        for name, version in (("gptq", 1), ("gptq_v2", 2))
        for bits in (2, 3, 4, 8)
    },
    **{
        f"fly.gptq_table_int{bits}": Format(functools.partial(_decode_gptq_table, bits))
        for bits in (2, 3, 4, 8)
    },
    "awq": Format(_decode_awq, shard=_by_columns),
    "bitnet": Format(_decode_bitnet, shard=_shard_bitnet),
}
