"""HQQ. Each layer has its own settings, as small tensors."""

import torch
from torch import Tensor

from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme, overwrite
from fly_torch._checkpoints.schemes.settings import Settings, unsupported
from fly_torch._formats.bits import pack
from fly_torch._formats.format import FLOATS, describe

# The bits of a field, the word, and the widths that it holds.
_PACKINGS = {
    "8bit_u8": (8, torch.uint8, (8, 6, 5)),
    "4bit_u8": (4, torch.uint8, (4,)),
    "3bit_32": (3, torch.int32, (3,)),
    "2bit_u8": (2, torch.uint8, (2, 1.58)),
    "1bit_u8": (1, torch.uint8, (1,)),
}
# How it was searched for and run, and what the other tensors tell.
_HARMLESS = """compute_dtype unpack_view_dtype view_as_float offload_meta encoded_state_dict
    stores_quant_config channel_wise optimize round_zero quant_scale quant_zero"""


def _number(layer: Layer, suffix: str) -> float:
    if (found := layer.take(suffix)).numel() != 1:
        raise ValueError(f"expected its {suffix[1:]} to be one number, but got {describe(found)}")
    return round(float(found.item()), 2)


def _matrix(layer: Layer) -> tuple[tuple[int, int], int]:
    """The shape that the weight was viewed in, and the dimension along which a scale is shared."""
    if (shape := layer.take(".shape").flatten()[:4].tolist()) != list(layer.shape):
        raise ValueError(f"the config gives {list(layer.shape)}, but its shape is {shape}")
    if (axis := _number(layer, ".axis")) not in (0, 1):
        raise unsupported("its axis", axis, [0, 1])
    size, count = (
        layer.has(".group_size") and _number(layer, ".group_size"),
        layer.rows * layer.depth,
    )
    if size is False or layer.take(".scale").ndim == 0:
        return (layer.rows, layer.depth), int(axis)
    if not size >= 1 or size % 1 or count % size:
        raise ValueError(f"expected a group_size that divides {count} values, but got {size}")
    sides = count // int(size), int(size)
    return sides if axis else (sides[1], sides[0]), int(axis)


def _codes(words: Tensor, bits: int, rows: int) -> Tensor:
    """Each field of the words has a share of the rows, and the highest has the first."""
    shifts = reversed(range(0, 8 * words.element_size() - bits + 1, bits))
    return torch.cat([(words >> shift & (1 << bits) - 1).byte() for shift in shifts])[:rows]


def _read(layer: Layer) -> Found:
    packing = bytes(layer.take(".packing", torch.uint8).flatten()[:32].tolist()).decode("latin-1")
    if packing not in _PACKINGS:
        raise unsupported("its packing", packing, _PACKINGS)
    bits, word, widths = _PACKINGS[packing]
    if (width := _number(layer, ".nbits")) not in widths:
        raise ValueError(f"its nbits of {width:g} does not go with its packing {packing}")
    (rows, columns), axis = _matrix(layer)
    words = layer.take(".W_q", word, *FLOATS)
    if (
        words.is_floating_point()
        and words.ndim
        and words.shape[-1] * words.element_size() % word.itemsize == 0
    ):
        words = words.view(word)
    wanted = -(-rows // (8 * word.itemsize // bits)), columns
    if words.shape != wanted or words.dtype != word:
        raise ValueError(
            f"by its nbits and group_size, W_q is {list(wanted)}, but got {describe(words)}"
        )
    shape = () if layer.take(".scale").ndim == 0 else (rows, 1) if axis else (1, columns)
    scale, zero = (layer.take(each, *FLOATS, shape=shape) for each in (".scale", ".zero"))
    for each in _HARMLESS.split():
        if layer.has(f".{each}"):
            layer.take(f".{each}")
    packed = overwrite(words, pack(_codes(words, bits, rows).view(layer.shape), bits))
    return f"fly.hqq_int{bits}", [packed, *torch.atleast_2d(scale, zero)]


def scheme(settings: Settings) -> Scheme:
    # The library too believes the layers.
    settings.finish("quant_config")
    return Scheme((".W_q", ".packing"), _read)
