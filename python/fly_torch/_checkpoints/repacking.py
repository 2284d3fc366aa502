"""Rearranges the integer layouts that are slow to read. No weight changes, and no part grows."""

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from fly_torch._formats.integer import awq_columns, gptq_zeros
from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.packed import Packed

ops = torch.ops.fly
_BITS = {"awq": 4, "int4": 4, "int8": 8} | {
    f"{name}_int{bits}": bits for name in ("gptq", "gptq_v2") for bits in (2, 3, 4, 8)
}
# Experts are rearranged in batches of about this many words, which bounds the memory that it takes.
_BATCH = 1 << 16


def _words(codes: Tensor, bits: int) -> Tensor:
    packed: Tensor = ops.pack(codes, bits)
    return packed.view(torch.int32)


def _in_place_of(old: Tensor, new: Tensor) -> Tensor:
    """A mapped page that is written to becomes the process's own, so memory does not double."""
    return old.view(new.shape).copy_(new.clone())


def _sorting(g_idx: Tensor, groups: int) -> Tensor | None:
    """None unless all groups are equally large."""
    found, order = g_idx.long().sort(stable=True)
    size = len(g_idx) // groups
    even = torch.arange(groups, device=g_idx.device).repeat_interleave(size)
    return order.int() if torch.equal(found, even) else None


def _along_rows(words: Tensor, format: str, order: Tensor | None) -> Tensor:
    rows, bits = words.mT if format.startswith("gptq_") else words, _BITS[format]
    if format == "awq":
        rows = _words(awq_columns(ops.unpack(words, bits)).mT, bits)
    return rows if order is None else _words(ops.unpack(rows, bits).index_select(1, order), bits)


def repacked(layer: PackedLinear) -> PackedLinear:
    """The layer with its codes along its rows, and each group's columns together. It takes over the
    old one's memory."""
    format, (words, *others), shape = layer.format, layer.parts, layer._shape
    is_gptq, bits = format.startswith("gptq_"), _BITS[format]
    if words.dtype != torch.int32 or any(size * bits % 32 for size in shape[-2:]):
        return layer

    g_idx = [others.pop()] if len(others) > 1 and others[-1].ndim < len(shape) else []
    # There is no format of 2 or 3 bits with codes along the rows.
    if (is_gptq or format == "awq") and bits in (4, 8):
        zeros = ops.unpack(others[0], bits)
        zeros = gptq_zeros(zeros, bits, 1 + ("v2" in format)) if is_gptq else awq_columns(zeros)
        others = [_in_place_of(others[1], others[1].mT)]
        if (zeros != 1 << bits - 1).any():
            others.append(_words(zeros, bits).mT)
        format, is_gptq = f"int{bits}", False

    groups = len(others[1]) if is_gptq else others[0].numel() // shape[0]
    # Experts would each need an order of their own.
    order = _sorting(g_idx[0], groups) if g_idx and groups and len(shape) == 2 else None
    if order is not None:
        g_idx = []
    elif format == layer.format:
        return layer
    for batch in [words] if len(shape) == 2 else words.split(-(-_BATCH // words[0].numel())):
        rows = _along_rows(batch, layer.format, order)
        new = _in_place_of(batch, rows.mT if is_gptq else rows)
    words = words.view(*shape[:-2], *new.shape[-2:])
    rearranged = PackedLinear([words, *others, *g_idx], format, layer.bias, shape, order)
    return rearranged._quantizing(layer._activations)


def repack_all(layers: dict[str, Packed]) -> None:
    chosen = {
        name: layer
        for name, layer in layers.items()
        if isinstance(layer, PackedLinear) and layer.format in _BITS and layer.order is None
    }
    for name in tqdm(chosen, desc="Repacking", delay=1):
        layers[name] = repacked(chosen[name])
