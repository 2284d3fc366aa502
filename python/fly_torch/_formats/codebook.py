"""bitsandbytes' NF4 and FP4: a stored code book, and blocks over the flattened weight."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fly_torch._formats.bits import pack, unpack
from fly_torch._formats.format import Format, Share, expect, split_last

# Quantiles of a normal distribution, as float32.
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_BLOCK_SIZES = [32 << power for power in range(8)]


def _spread(scales: Tensor, count: int, sizes: Sequence[int], name: str) -> Tensor:
    """A scale for each of `count` values. Only one size of block gives their number."""
    for size in sizes:
        if scales.shape[-1] == -(-count // size):
            return scales.repeat_interleave(size, -1)[..., :count]
    raise ValueError(
        f"expected one {name} for each block of {' or '.join(map(str, sizes))} among {count} "
        f"values, but got {scales.shape[-1]}"
    )


def _look_up(book: Tensor, codes: Tensor) -> Tensor:
    return book[codes.long()] if book.ndim == 1 else book.gather(-1, codes.long())


def _plain_absmax(experts: Sequence[int], absmax: Tensor, *nested: Tensor | None) -> Tensor:
    nested_absmax, nested_quant_map, offset = (*nested, None, None, None)[:3]
    if nested_absmax is None:
        expect("absmax", absmax, torch.float32)
        return absmax.reshape(*experts, -1)
    if nested_quant_map is None or offset is None:
        raise ValueError("expected 3 parts, or 6 with nested scales")
    expect("absmax", absmax, torch.uint8)
    expect("nested_absmax", nested_absmax, torch.float32)
    expect("nested_quant_map", nested_quant_map, torch.float32, shape=[*experts, 256])
    expect("nested_offset", offset, torch.float32, shape=experts)
    codes = absmax.reshape(*experts, -1)
    factors = _spread(nested_absmax.reshape(*experts, -1), codes.shape[-1], [256], "nested_absmax")
    return _look_up(nested_quant_map, codes) * factors + (offset[..., None] if experts else offset)


def _decode(
    weight: Tensor,
    absmax: Tensor,
    quant_map: Tensor,
    nested_absmax: Tensor | None = None,
    nested_quant_map: Tensor | None = None,
    nested_offset: Tensor | None = None,
    *,
    shape: Sequence[int],
) -> Tensor:
    # Experts with code books of their own were flattened one by one.
    experts = shape[:-2] if quant_map.ndim > 1 else ()
    count = math.prod(shape[len(experts) :])
    expect("quant_map", quant_map, torch.float32, shape=[*experts, 16])
    packed = weight.flatten(len(experts))
    expect("weight", packed, torch.uint8, shape=[*experts, -(-count // 2)])
    codes = unpack(packed, 4, msb_first=True)[..., :count]
    scales = _plain_absmax(experts, absmax, nested_absmax, nested_quant_map, nested_offset)
    factors = _spread(scales, count, _BLOCK_SIZES, "absmax")
    return (_look_up(quant_map, codes) * factors).view(shape)


def _encode_nf4(weight: Tensor) -> list[Tensor]:
    count = weight.numel()
    flat = torch.nn.functional.pad(weight.flatten().float(), (0, -count % 64))
    blocks = split_last(flat, 64)
    absmax = blocks.abs().amax(-1)
    scaled = (blocks * absmax.clamp(min=1e-38).reciprocal()[:, None]).flatten()
    codes = torch.zeros_like(scaled, dtype=torch.uint8)
    for low, high in itertools.pairwise(_NF4):
        codes = codes + (scaled > (low + high) / 2)
    packed = pack(codes, 4, msb_first=True)[: -(-count // 2), None]
    return [packed, absmax, torch.tensor(_NF4, dtype=torch.float32, device=weight.device)]


def _shard(parts: Sequence[Tensor], share: Share) -> list[Tensor]:
    weight, absmax, quant_map, *nested = parts
    n, k = share.weight_shape
    # One scale for each of the smallest blocks, unless the stored blocks end where a piece does.
    scales = _plain_absmax((), absmax, *nested)
    width = k // share.count if share.dim == 1 else k
    if (stored := n * k // len(scales)) * len(scales) != n * k or width % stored:
        scales = _spread(scales, n * k, _BLOCK_SIZES, "absmax")[:: _BLOCK_SIZES[0]]
        split_last(weight.new_empty(0, width), _BLOCK_SIZES[0])
    pieces = [share.of(part.view(n, -1), share.dim) for part in (weight, scales.contiguous())]
    return [pieces[0].reshape(-1, 1), pieces[1].flatten(), quant_map]


FORMATS = {"nf4": Format(_decode, _encode_nf4, _shard), "fp4": Format(_decode, shard=_shard)}
