"""GGUF's blocks. Each decode takes [..., bytes of a block] and gives [..., its weights]."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fly_torch._formats.format import Format, divide, expect, look_up, split_last
from fly_torch._formats.microscaling import E2M1, E8M0

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(two_bytes: Tensor) -> Tensor:
    return two_bytes.view(torch.float16).float()


def _planes(packed: Tensor, bits: int, run: int) -> Tensor:
    """In each run of bytes, the lowest fields of all come first, then the next ones."""
    runs = split_last(packed, run)
    return torch.stack([runs >> at & (1 << bits) - 1 for at in range(0, 8, bits)], -2).flatten(-3)


def _scale(codes: Tensor, scales: Tensor, minima: Tensor | None = None) -> Tensor:
    groups = split_last(codes, codes.shape[-1] // scales.shape[-1]) * scales[..., None]
    return (groups if minima is None else groups - minima[..., None]).flatten(-2)


def _q4_0(block: Tensor) -> Tensor:
    return _half(block[..., :2]) * (_planes(block[..., 2:], 4, 16).int() - 8)


def _q4_1(block: Tensor) -> Tensor:
    return _half(block[..., :2]) * _planes(block[..., 4:], 4, 16) + _half(block[..., 2:4])


def _five_bits(packed: Tensor) -> Tensor:
    return _planes(packed[..., 4:], 4, 16) | _planes(packed[..., :4], 1, 1) << 4


def _q5_0(block: Tensor) -> Tensor:
    return _half(block[..., :2]) * (_five_bits(block[..., 2:]).int() - 16)


def _q5_1(block: Tensor) -> Tensor:
    return _half(block[..., :2]) * _five_bits(block[..., 4:]) + _half(block[..., 2:4])


def _q8_0(block: Tensor) -> Tensor:
    return _half(block[..., :2]) * block[..., 2:].view(torch.int8)


def _q2_k(block: Tensor) -> Tensor:
    fields, codes, d, d_min = block.split([16, 64, 2, 2], -1)
    return _scale(_planes(codes, 2, 32), _half(d) * (fields & 15), _half(d_min) * (fields >> 4))


def _q3_k(block: Tensor) -> Tensor:
    high, low, low_fields, high_fields, d = block.split([32, 64, 8, 4, 2], -1)
    fields = _planes(low_fields, 4, 8) | _planes(high_fields, 2, 4) << 4
    codes = _planes(low, 2, 32) | _planes(high, 1, 32) << 2
    return _scale(codes.int() - 4, _half(d) * (fields.int() - 32))


def _scale_by_six_bits(codes: Tensor, head: Tensor) -> Tensor:
    d, d_min, first, second, shared = head.split([2, 2, 4, 4, 4], -1)
    scales = torch.cat([first & 63, shared & 15 | first >> 6 << 4], -1)
    minima = torch.cat([second & 63, shared >> 4 | second >> 6 << 4], -1)
    return _scale(codes, _half(d) * scales, _half(d_min) * minima)


def _q4_k(block: Tensor) -> Tensor:
    return _scale_by_six_bits(_planes(block[..., 16:], 4, 32), block[..., :16])


def _q5_k(block: Tensor) -> Tensor:
    head, high, low = block.split([16, 32, 128], -1)
    return _scale_by_six_bits(_planes(low, 4, 32) | _planes(high, 1, 32) << 4, head)


def _q6_k(block: Tensor) -> Tensor:
    low, high, fields, d = block.split([128, 64, 16, 2], -1)
    codes = _planes(low, 4, 64) | _planes(high, 2, 32) << 4
    return _scale(codes.int() - 32, _half(d) * fields.view(torch.int8))


def _iq4_nl(block: Tensor) -> Tensor:
    return _half(block[..., :2]) * look_up(_IQ4, _planes(block[..., 2:], 4, 16))


def _iq4_xs(block: Tensor) -> Tensor:
    d, high_fields, low_fields, codes = block.split([2, 2, 4, 128], -1)
    fields = _planes(low_fields, 4, 1) | _planes(high_fields, 2, 1) << 4
    return _scale(look_up(_IQ4, _planes(codes, 4, 16)), _half(d) * (fields.int() - 32))


def _mxfp4(block: Tensor) -> Tensor:
    """GGUF's table has no negative zero."""
    table = E2M1.magnitudes + [0 - each for each in E2M1.magnitudes]
    return look_up(table, _planes(block[..., 1:], 4, 16)) * block[..., :1].view(E8M0).float()


def _inverse(scale: Tensor) -> Tensor:
    return torch.where(scale == 0, 0, scale.reciprocal())


def _join(scale: Tensor, codes: Tensor) -> list[Tensor]:
    return [torch.cat([scale.half().view(torch.uint8), codes], -1).flatten(-2)]


def _encode_q4_0(weight: Tensor) -> list[Tensor]:
    blocks = split_last(weight.float(), 32)
    scale = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    codes = (blocks * _inverse(scale) + 8.5).clamp(0, 15).to(torch.uint8)
    return _join(scale, codes[..., :16] | codes[..., 16:] << 4)


def _encode_q8_0(weight: Tensor) -> list[Tensor]:
    blocks = split_last(weight.float(), 32)
    scale = divide(blocks.abs().amax(-1, keepdim=True), 127)
    scaled = blocks * _inverse(scale)
    # Ties go away from zero.
    rounded = scaled.trunc() + ((scaled - scaled.trunc()) * 2).trunc()
    return _join(scale, rounded.to(torch.int8).view(torch.uint8))


def _decode(decode_block: Callable[[Tensor], Tensor], size: int, blocks: Tensor) -> Tensor:
    expect("blocks", blocks, torch.uint8)
    return decode_block(split_last(blocks, size, "bytes")).flatten(-2)


_BLOCK_BYTES = {
    _q4_0: 18,
    _q4_1: 20,
    _q5_0: 22,
    _q5_1: 24,
    _q8_0: 34,
    _q2_k: 84,
    _q3_k: 110,
    _q4_k: 144,
    _q5_k: 176,
    _q6_k: 210,
    _iq4_nl: 18,
    _iq4_xs: 136,
    _mxfp4: 17,
}
_ENCODES = {_q4_0: _encode_q4_0, _q8_0: _encode_q8_0}
FORMATS = {
    f"gguf{decode.__name__}": Format(
        functools.partial(_decode, decode, size), _ENCODES.get(decode), by_rows=True
    )
    for decode, size in _BLOCK_BYTES.items()
}
