"""8-bit floats with a scale for the whole weight, for each row, or for each block of both."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fly_torch._formats.format import (
    FLOATS,
    Format,
    describe,
    divide,
    expect,
    one_for_each_weight,
    split_last,
)
from fly_torch._formats.microscaling import E4M3, E8M0

BLOCK = 128
FLOAT8S = (E4M3, torch.float8_e5m2, torch.float8_e4m3fnuz)
_SCALES = (*FLOATS, E8M0)


def _scale_blocks(weight: Tensor, scales: Tensor, height: int, width: int) -> Tensor:
    """The last block of each side may be short."""
    expect("weight", weight, *FLOAT8S)
    *experts, n, k = weight.shape
    expect("scales", scales, *_SCALES, shape=(*experts, -(-n // height), -(-k // width)))
    rows = scales.float().repeat_interleave(height, -2)[..., :n, :]
    return weight.float() * rows.repeat_interleave(width, -1)[..., :k]


def _decode(weight: Tensor, scales: Tensor) -> Tensor:
    if scales.ndim < weight.ndim:
        scales = one_for_each_weight("scales", scales, weight.shape[:-2], *_SCALES)
        scales = scales.expand(*weight.shape[:-2], 1, 1)
    (n, k), (rows, columns) = weight.shape[-2:], scales.shape[-2:]
    if not (0 < rows <= n and 0 < columns <= k) or n % rows or k % columns:
        raise ValueError(
            f"expected scales for equal blocks of {[n, k]}, but got {describe(scales)}"
        )
    return _scale_blocks(weight, scales, n // rows, k // columns)


def _decode_blocks(weight: Tensor, scales: Tensor) -> Tensor:
    return _scale_blocks(weight, scales, BLOCK, BLOCK)


def _scales_for(largest: Tensor) -> Tensor:
    return divide(largest, torch.finfo(E4M3).max).clamp(min=torch.finfo(torch.float32).tiny)


def _narrow(values: Tensor) -> Tensor:
    return values.clamp(torch.finfo(E4M3).min, torch.finfo(E4M3).max).to(E4M3)


def _encode_rows(weight: Tensor) -> list[Tensor]:
    scales = _scales_for(weight.float().abs().amax(-1, keepdim=True))
    return [_narrow(weight.float() / scales), scales]


def _encode_blocks(weight: Tensor) -> list[Tensor]:
    n, k = weight.shape[-2:]
    padded = F.pad(weight.float().abs(), (0, -k % BLOCK, 0, -n % BLOCK))
    by_rows = split_last(padded, BLOCK).amax(-1)
    scales = _scales_for(torch.unflatten(by_rows, -2, (-1, BLOCK)).amax(-2))
    spread = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
    return [_narrow(weight.float() / spread[..., :n, :k]), scales]


FORMATS = {
    "fly.fp8": Format(_decode, _encode_rows),
    "fly.fp8_block": Format(_decode_blocks, _encode_blocks),
}
