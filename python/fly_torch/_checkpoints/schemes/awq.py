"""AWQ, as AutoAWQ, GPTQModel, AutoRound and Quark write it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fly_torch._checkpoints.schemes import gptq
from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme, by_name, overwrite
from fly_torch._checkpoints.schemes.settings import Settings
from fly_torch._checkpoints.stored import Layers
from fly_torch._formats.bits import pack, unpack
from fly_torch._formats.format import FLOATS
from fly_torch._formats.integer import awq_columns, int_format

_FUSING = "do_fuse fuse_max_seq_len modules_to_fuse meta desc_act export"
_STORED = (".qweight", ".qzeros", ".scales")
LAYOUTS = ("gemm", "gemv", "gemv_fast", "llm-awq")
WIDTHS = range(4, 8)


class Awq(NamedTuple):
    group_size: int | None
    # None stands for codes that are signed if their zero points are 0.
    signed: bool | None = False
    in_order: bool = False
    layout: str = "gemm"
    bits: int = 4


def _groups(layer: Layer, kind: Awq, scales: str) -> int:
    groups = gptq.count_groups(layer, kind.group_size, scales)
    if groups > 1 and layer.depth % (kind.group_size or groups):
        raise ValueError(f"a group_size of {kind.group_size} does not divide {layer.depth} columns")
    return groups


def _in_awq_order(words: Tensor) -> Tensor:
    codes = unpack(words, 4).unflatten(-1, (-1, 4, 2)).mT.flatten(-3)
    return overwrite(words, pack(codes, 4).view(torch.int32))


def unsigned(words: Tensor) -> Tensor:
    """Adding 8 to each signed code and zero point leaves their difference."""
    return words.view(torch.uint8).bitwise_xor_(0x88).view(torch.int32)


def read(layer: Layer, kind: Awq, suffixes: tuple[str, str, str] = _STORED) -> Found:
    if kind.layout != "gemm":
        return _read_gemv(layer, kind)
    experts, groups = layer.experts, _groups(layer, kind, suffixes[2])
    width = -(-layer.rows * kind.bits // 32)
    scales = layer.take(suffixes[2], *FLOATS, shape=(*experts, groups, layer.rows))
    codes = [
        layer.take(suffix, torch.int32, shape=(*experts, count, width))
        for suffix, count in zip(suffixes, (layer.depth, groups), strict=False)
    ]
    if kind.bits != 4:
        return _read_wide(layer, kind.bits, codes[0], codes[1], scales)
    if kind.signed or (kind.signed is None and not codes[1].any()):
        codes = [*map(unsigned, codes)]
    return "awq", [*(map(_in_awq_order, codes) if kind.in_order else codes), scales]


def _read_wide(layer: Layer, bits: int, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Found:
    """AutoRound's 5 to 7 bits become compressed-tensors' layout."""
    if (layer.rows | layer.depth) % 32:
        raise ValueError(f"codes of {bits} bits need sides that are multiples of 32")
    codes, zeros = (awq_columns(unpack(each, bits)) for each in (qweight, qzeros))
    rows, zeros = (pack(each, bits).contiguous().view(torch.int32) for each in (codes.mT, zeros))
    parts = [overwrite(qweight, rows), overwrite(scales, scales.mT), overwrite(qzeros, zeros.mT)]
    return int_format(bits), parts


def _read_interleaved(layer: Layer, groups: int, padded: int) -> Found:
    """Four rows take turns, 64 codes at a time. The zero points are multiplied by their scales."""
    if layer.rows % 4 or layer.depth % 64:
        raise ValueError("its version needs a multiple of 4 rows, and of 64 columns")
    words = layer.take(".qweight", torch.int16, shape=(layer.rows // 4, layer.depth))
    names = ".scales", ".scaled_zeros" if layer.has(".scaled_zeros") else ".qzeros"
    scales, offsets = (
        layer.take(each, *FLOATS, shape=(padded, layer.rows))[:groups].T.float() for each in names
    )
    # Four rows, 64 columns, row, 32 columns, pair, odd, 8 columns.
    codes = unpack(words, 4).reshape(len(words), -1, 4, 2, 4, 2, 4).permute(0, 2, 1, 3, 6, 4, 5)
    signed = overwrite(words, pack(codes.reshape(layer.shape) ^ 8, 4))
    return "fly.torchao_int4", [signed, scales, offsets + 8 * scales]


def _read_gemv(layer: Layer, kind: Awq) -> Found:
    """Its rows of scales and of zero points are padded."""
    size = kind.group_size or 128
    groups = _groups(layer, kind._replace(group_size=size), ".scales")
    step = {64: 2, 32: 4}.get(size, 1)
    width = -(-groups // (8 * step)) * step
    if kind.layout != "gemv":
        return _read_interleaved(layer, groups, 8 * width)
    qweight = layer.codes(".qweight", torch.int32, bits=4)
    scales = layer.take(".scales", *FLOATS, shape=(layer.rows, 8 * width))[:, :groups]
    zeros = unpack(layer.take(".qzeros", torch.int32, shape=(layer.rows, width)), 4)[:, :groups]
    return "int4", [qweight, scales, pack(zeros.mT, 4).contiguous().view(torch.int32).mT]


def _take_unpacked(stored: Layers) -> None:
    """Quark calls its dense weights `qweight` too. Scales with no codes belong to an activation."""
    tensors = stored.tensors
    for name in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        is_alone = not any(name + each in tensors for each in (".weight", *_STORED[1:]))
        if is_alone and tensors[f"{name}.qweight"].dtype in FLOATS:
            tensors[f"{name}.weight"] = tensors.pop(f"{name}.qweight")
    for name in [key.removesuffix(".scales") for key in tensors if key.endswith(".scales")]:
        if not any(name + mark in tensors for mark in gptq.MARKS) and not stored.is_unused(name):
            stored.divide_output(name, tensors.pop(f"{name}.scales"))


def _kind(settings: Settings, usual: Awq) -> Awq:
    is_plain = usual.layout == "gemm" and not usual.in_order
    bits = settings.bits("bits|w_bit|wbits", *(WIDTHS if is_plain else [4]), default=usual.bits)
    settings.choice("pack_dtype", "int32", "torch.int32", default="int32")
    size = settings.group_size("group_size|q_group_size", usual.group_size)
    settings.finish(gptq.TUNING, _FUSING)
    return usual._replace(group_size=size, bits=bits)


def scheme(settings: Settings) -> Scheme:
    settings.choice("method", "awq", "gptq", default="awq")
    layout = settings.choice("version|format|checkpoint_format", *LAYOUTS, default="gemm")
    if settings.get("backend", "").lower() == "llm-awq":
        layout = "llm-awq"
    # Quark's symmetric codes are signed. Other libraries' lie around a zero point of 8.
    signed = False if settings.get("zero_point", True) else None
    in_order = settings.choice("pack_method", "reorder", "order", default="reorder") == "order"
    entries = gptq.dynamic(settings)
    usual = _kind(settings, Awq(None, signed, in_order, layout))
    own = [(regex, _kind(each, usual)) for regex, each in entries]
    return Scheme(gptq.MARKS, by_name(read, usual, own), _take_unpacked)
