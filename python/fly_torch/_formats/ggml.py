"""GGUF's blocks. Each decode takes [..., bytes of a block] and gives [..., its weights]."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fly_torch._formats.bits import INTEGER_OF_BYTES
from fly_torch._formats.format import Format, divide, expect, look_up, split_last
from fly_torch._formats.microscaling import E2M1, E8M0, SmallFloat

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# GGUF's table has no negative zero.
_FP4 = E2M1.magnitudes + [0 - each for each in E2M1.magnitudes]


def _half(two_bytes: Tensor) -> Tensor:
    return two_bytes.view(torch.float16).float()


def _planes(packed: Tensor, bits: int, run: int) -> Tensor:
    """In each run of bytes, the lowest fields of all come first, then the next ones."""
    runs = split_last(packed, run)
    return torch.stack([runs >> at & (1 << bits) - 1 for at in range(0, 8, bits)], -2).flatten(-3)


def _scale(codes: Tensor, scales: Tensor, minima: Tensor | None = None) -> Tensor:
    groups = split_last(codes, codes.shape[-1] // scales.shape[-1]) * scales[..., None]
    return (groups if minima is None else groups - minima[..., None]).flatten(-2)


def _q1_0(block: Tensor) -> Tensor:
    return _half(block[..., :2]) * (2 * _planes(block[..., 2:], 1, 1).int() - 1)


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
    return look_up(_FP4, _planes(block[..., 1:], 4, 16)) * block[..., :1].view(E8M0).float()


def _nvfp4(block: Tensor) -> Tensor:
    """The scales are E4M3 whose sign is ignored, and whose positive NaN is 0."""
    magnitudes = SmallFloat(4, 3).magnitudes
    scales = look_up([*magnitudes[:-1], 0, *magnitudes], block[..., :4])
    return _scale(look_up(_FP4, _planes(block[..., 4:], 4, 8)), scales)


def _tq1_0(block: Tensor) -> Tensor:
    """A byte is a fraction, whose digits in base 3 are the codes."""
    *runs, d = block.split([32, 16, 4, 2], -1)
    counts = zip(runs, (5, 5, 4), strict=True)
    fractions = torch.cat([run * 3**digit for run, count in counts for digit in range(count)], -1)
    return _half(d) * ((fractions.int() * 3 >> 8) - 1)


def _tq2_0(block: Tensor) -> Tensor:
    return _half(block[..., 64:]) * (_planes(block[..., :64], 2, 32).int() - 1)


@functools.cache
def _grid_rows(kind: str) -> tuple[list[int], torch.dtype]:
    """The `gguf` package's code book, with each point's 4 or 8 bytes as one integer."""
    try:
        from gguf import quants
    except ModuleNotFoundError as error:
        raise ImportError(f"{kind} needs the gguf package: install fly-torch[models]") from error
    book = getattr(quants, kind)
    book.init_grid()
    width = book.grid.shape[-1]
    return book.grid.astype("i1").view(f"i{width}").ravel().tolist(), INTEGER_OF_BYTES[width]


def _points(kind: str, codes: Tensor) -> Tensor:
    """Each code stands for several weights."""
    rows, dtype = _grid_rows(kind)
    return torch.tensor(rows, dtype=dtype, device=codes.device)[codes.long()].view(torch.int8)


def _signed(points: Tensor, signs: Tensor) -> Tensor:
    return torch.where(_planes(signs, 1, 1) == 0, points, -points)


def _shorts(packed: Tensor) -> Tensor:
    return packed.view(torch.int16).int() & 0xFFFF


def _fields(words: Tensor, bits: int) -> Tensor:
    """The four lowest of each word."""
    fields = [words >> at * bits & (1 << bits) - 1 for at in range(4)]
    return torch.stack(fields, -1).flatten(-2)


def _with_parity(signs: Tensor) -> Tensor:
    """Seven signs are stored, and the eighth makes the count of negative ones even."""
    parity = signs
    for distance in (4, 2, 1):
        parity = parity ^ parity >> distance
    return (signs | parity << 7).to(torch.uint8)


def _sign_and_scale(points: Tensor, words: Tensor, d: Tensor, step: float) -> Tensor:
    """Four bytes hold the signs of 32 weights, and then their scale."""
    low, high = split_last(_shorts(words), 2).unbind(-1)
    signs = _with_parity(_fields(low | high << 16, 7))
    return _scale(_signed(points, signs), _half(d) * ((high >> 12) + 0.5) * step)


def _iq2_xxs(block: Tensor) -> Tensor:
    codes, words = (each.flatten(-2) for each in split_last(block[..., 2:], 8).chunk(2, -1))
    return _sign_and_scale(_points("IQ2_XXS", codes), words, block[..., :2], 0.25)


def _iq2_xs(block: Tensor) -> Tensor:
    d, codes, fields = block.split([2, 64, 8], -1)
    points = _signed(_points("IQ2_XS", _shorts(codes) & 511), _with_parity(_shorts(codes) >> 9))
    return _scale(points, _half(d) * (_planes(fields, 4, 1) + 0.5) * 0.25)


def _iq2_s(block: Tensor) -> Tensor:
    d, low, signs, high, fields = block.split([2, 32, 32, 8, 8], -1)
    points = _signed(_points("IQ2_S", low | _planes(high, 2, 1).int() << 8), signs)
    return _scale(points, _half(d) * (_planes(fields, 4, 1) + 0.5) * 0.25)


def _iq3_xxs(block: Tensor) -> Tensor:
    d, codes, words = block.split([2, 64, 32], -1)
    return _sign_and_scale(_points("IQ3_XXS", codes), words, d, 0.5)


def _iq3_s(block: Tensor) -> Tensor:
    d, low, high, signs, fields = block.split([2, 64, 8, 32, 4], -1)
    points = _signed(_points("IQ3_S", low | _planes(high, 1, 1).int() << 8), signs)
    return _scale(points, _half(d) * (2 * _planes(fields, 4, 1) + 1))


def _scale_ternary(codes: Tensor, lowered: Tensor, d: Tensor, fields: Tensor) -> Tensor:
    """Each group's points are raised or lowered by an eighth."""
    points = _points("IQ1_S", codes)
    groups = split_last(points, points.shape[-1] // lowered.shape[-1])
    moved = groups + (0.125 - 0.25 * lowered)[..., None]
    return _scale(moved.flatten(-2), d * (2 * fields + 1))


def _iq1_s(block: Tensor) -> Tensor:
    d, low, rest = block.split([2, 32, 16], -1)
    words = _shorts(rest)
    return _scale_ternary(low | _fields(words, 3) << 8, words >> 15, _half(d), words >> 12 & 7)


def _iq1_m(block: Tensor) -> Tensor:
    """The block's scale lies in the highest four bits of four words."""
    low, high, rest = block.split([32, 16, 8], -1)
    nibbles, words = _planes(high, 4, 1).int(), _shorts(rest)
    a, b, c, d = (words >> 12).chunk(4, -1)
    scale = _half((a | b << 4 | c << 8 | d << 12).short())
    return _scale_ternary(low | (nibbles & 7) << 8, nibbles >> 3, scale, _fields(words, 3))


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


def _decode_nvfp4(blocks: Tensor, scale: Tensor | None = None) -> Tensor:
    """A file may have a further scale for the whole weight, or for each expert."""
    weight = _decode(_nvfp4, 36, blocks)
    if scale is None:
        return weight
    expect("scale", scale, torch.float32, shape=weight.shape[:-2] or (1,))
    return weight * scale.view(*weight.shape[:-2], 1, 1)


_ENCODES: dict[object, Callable[[Tensor], list[Tensor]]] = {
    _q4_0: _encode_q4_0,
    _q8_0: _encode_q8_0,
}


def _named(prefix: str, block_bytes: dict[Callable[[Tensor], Tensor], int]) -> dict[str, Format]:
    return {
        prefix + decode.__name__: Format(
            functools.partial(_decode, decode, size), _ENCODES.get(decode), by_rows=True
        )
        for decode, size in block_bytes.items()
    }


FORMATS = (
    _named("gguf", {_q4_0: 18, _q4_1: 20, _q5_0: 22, _q5_1: 24, _q8_0: 34, _mxfp4: 17})
    | _named("gguf", {_q2_k: 84, _q3_k: 110, _q4_k: 144, _q5_k: 176, _q6_k: 210})
    | _named("gguf", {_iq4_nl: 18, _iq4_xs: 136})
    | _named("fly.gguf", {_iq1_s: 50, _iq1_m: 56, _iq2_xxs: 66, _iq2_xs: 74, _iq2_s: 82})
    | _named("fly.gguf", {_iq3_xxs: 98, _iq3_s: 110, _tq1_0: 54, _tq2_0: 66, _q1_0: 18})
    | {"fly.gguf_nvfp4": Format(_decode_nvfp4)}
)
# By the name of the type in a file.
FORMAT_OF_TYPE = {name.partition("_")[2].upper(): name for name in FORMATS}
