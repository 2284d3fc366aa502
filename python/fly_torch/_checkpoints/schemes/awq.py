"""AWQ, as AutoAWQ, GPTQModel, AutoRound and Quark write it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fly_torch._checkpoints.schemes import gptq
from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme, by_name, overwrite
from fly_torch._checkpoints.schemes.settings import Settings, unsupported
from fly_torch._checkpoints.stored import Layers
from fly_torch._formats.bits import pack, unpack
from fly_torch._formats.format import FLOATS

_FUSING = "do_fuse fuse_max_seq_len modules_to_fuse meta desc_act export"
_STORED = (".qweight", ".qzeros", ".scales")


class Awq(NamedTuple):
    group_size: int | None
    # None stands for codes that are signed if their zero points are 0.
    signed: bool | None = False
    in_order: bool = False
    by_rows: bool = False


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
    if kind.by_rows:
        return _read_gemv(layer, kind)
    experts, groups, width = layer.experts, _groups(layer, kind, suffixes[2]), -(-layer.rows // 8)
    scales = layer.take(suffixes[2], *FLOATS, shape=(*experts, groups, layer.rows))
    codes = [
        layer.take(suffix, torch.int32, shape=(*experts, count, width))
        for suffix, count in zip(suffixes, (layer.depth, groups), strict=False)
    ]
    if kind.signed or (kind.signed is None and not codes[1].any()):
        codes = [*map(unsigned, codes)]
    return "awq", [*(map(_in_awq_order, codes) if kind.in_order else codes), scales]


def _read_gemv(layer: Layer, kind: Awq) -> Found:
    """Its rows of scales and of zero points are padded."""
    size = kind.group_size or 128
    groups = _groups(layer, kind._replace(group_size=size), ".scales")
    step = {64: 2, 32: 4}.get(size, 1)
    width = -(-groups // (8 * step)) * step
    qweight = layer.codes(".qweight", torch.int32, bits=4)
    scales = layer.take(".scales", *FLOATS, shape=(layer.rows, 8 * width))[:, :groups]
    zeros = unpack(layer.take(".qzeros", torch.int32, shape=(layer.rows, width)), 4)[:, :groups]
    return "int4", [qweight, scales, pack(zeros.mT, 4).contiguous().view(torch.int32).mT]


def _divide_activations(stored: Layers) -> None:
    """Scales with no codes beside them belong to an activation."""
    tensors = stored.tensors
    for name in [key.removesuffix(".scales") for key in tensors if key.endswith(".scales")]:
        if not any(name + mark in tensors for mark in gptq.MARKS) and not stored.is_unused(name):
            stored.divide_output(name, tensors.pop(f"{name}.scales"))


def _kind(settings: Settings, usual: Awq) -> Awq:
    settings.bits("bits|w_bit|wbits", 4, default=4)
    settings.choice("pack_dtype", "int32", "torch.int32", default="int32")
    size = settings.group_size("group_size|q_group_size", usual.group_size)
    settings.finish(gptq.TUNING, _FUSING)
    return usual._replace(group_size=size)


def scheme(settings: Settings) -> Scheme:
    settings.choice("method", "awq", default="awq")
    if (backend := settings.get("backend", "")).lower() == "llm-awq":
        raise unsupported("the setting backend", backend)
    version = settings.choice("version|format|checkpoint_format", "gemm", "gemv", default="gemm")
    # Quark's symmetric codes are signed. Other libraries' lie around a zero point of 8.
    signed = False if settings.get("zero_point", True) else None
    in_order = settings.choice("pack_method", "reorder", "order", default="reorder") == "order"
    entries = gptq.dynamic(settings)
    usual = _kind(settings, Awq(None, signed, in_order, version == "gemv"))
    own = [(regex, _kind(each, usual)) for regex, each in entries]
    return Scheme(gptq.MARKS, by_name(read, usual, own), _divide_activations)
