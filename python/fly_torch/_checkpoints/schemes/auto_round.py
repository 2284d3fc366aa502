"""AutoRound, which stores other libraries' tensors under settings of its own."""

import re
from typing import NamedTuple

from fly_torch._checkpoints.schemes import awq, blocks, gptq, inputs
from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme, by_name, named
from fly_torch._checkpoints.schemes.settings import Settings, pattern, unsupported
from fly_torch._formats.float8 import FLOAT8S
from fly_torch._nn.activations import Activations

_FORMATS = re.compile(
    r"auto|auto_round(:(auto_)?(gptq|awq|gptqmodel|exllamav2|tritonv2|llm_compressor|fp8\w*"
    r"|mx_?fp\w*|nv_?fp4?))*"
)
_MX = r"mx_fp(4|8|4e2m1|8e4m3)?(_rceil)?"
_TYPES = re.compile(rf"int(_a?sym)?|{_MX}|nv_fp4?|(block_)?fp(8\w*)?|b?float")
_INPUTS = ("act_bits", "act_data_type", "act_group_size", "act_dynamic", "act_sym")


class Kind(NamedTuple):
    packing: str
    type: str
    bits: int
    block: blocks.Block
    # The settings that `_INPUTS` names, as text, since they may be anything.
    inputs: tuple[str, ...] = ("16", "int", "none", "true", "true")


def _read(layer: Layer, kind: Kind) -> Found:
    size = kind.block[1]
    if not _TYPES.fullmatch(kind.type):
        raise unsupported("the setting data_type", kind.type)
    if kind.type.startswith("int"):
        is_awq = "awq" in kind.packing
        if kind.bits not in (known := awq.WIDTHS if is_awq else gptq.WIDTHS):
            raise unsupported("the setting bits: the bit width", kind.bits, known)
        if is_awq:
            return awq.read(layer, awq.Awq(size, bits=kind.bits))
        is_less_one = kind.packing == "auto" or re.search(r"gptq\b", kind.packing)
        return gptq.read(layer, gptq.Gptq(kind.bits, size, 1 if is_less_one else 2))
    if kind.bits == 8:
        scales = ".weight_scale_inv" if layer.has(".weight_scale_inv") else ".weight_scale"
        return blocks.float8(layer, layer.codes(".weight", *FLOAT8S), scales, kind.block)
    names = ".weight_packed", ".weight_scale"
    if kind.bits == 4 and kind.type.startswith("nv"):
        return blocks.nvfp4(layer, "nvfp4_ct", size, *names, ".weight_global_scale")
    if kind.bits == 4 and kind.type.startswith("mx") and size == 32:
        return blocks.mx(layer, "mxfp4", *names)
    raise unsupported("the data_type, bits and group_size", (kind.type, kind.bits, size))


def _activations(layer: Layer) -> Activations | None:
    mode = None
    match layer.kind.inputs:
        case "16" | "32", *_:
            return None
        case "8", "fp" | "fp8" | "fp8_sym", "0", "false", "true":
            return inputs.static_fp8(layer)
        case "4", "nv_fp4_with_static_gs", "16", "true", "true":
            return inputs.nvfp4(layer, ".input_global_scale")
        case "8", "fp" | "fp8" | "fp8_sym", size, "true", "true":
            mode = "fp8" if size == "-1" else f"_fp8_by_{size}"
        case "4" | "8" as bits, kind, "32", "true", "true" if re.fullmatch(_MX, kind):
            mode = f"_mxfp{bits}_ceil" if kind.endswith("_rceil") else f"mxfp{bits}"
    return inputs.dynamic(mode, "the settings", dict(zip(_INPUTS, layer.kind.inputs, strict=True)))


def _kind(settings: Settings, usual: Kind) -> Kind:
    block: blocks.Block | None
    if isinstance(settings.raw("group_size"), list):
        block = settings.block("group_size")
    elif settings.raw("group_size") == 0:
        block = blocks.TENSOR
    else:
        block = (1, size) if (size := settings.group_size("group_size")) else None
    type, bits = settings.get("data_type", usual.type), settings.get("bits", usual.bits)
    settings.finish(gptq.TUNING, "fmt activation_scheme weight_block_size")
    found = zip(map(settings.raw, _INPUTS), usual.inputs, strict=True)
    of_inputs = tuple(default if own is None else str(own).lower() for own, default in found)
    return Kind(usual.packing, type, bits, block or usual.block, of_inputs)


def scheme(settings: Settings) -> Scheme:
    # Its first releases had the layout in `backend`.
    backend = settings.get("backend", "auto")
    packing = settings.get("packing_format", backend if "auto_round" in backend else "auto")
    if not _FORMATS.fullmatch(packing):
        raise unsupported("the setting packing_format", packing)
    entries = settings.sections("extra_config")
    usual = _kind(settings, Kind(packing, "int", 4, (1, 128)))
    kinds = {name: _kind(each, usual) for name, each in entries.items()}
    plain = {name for name in kinds if re.fullmatch(r"[\w.]+", name)}
    own = [(named(name), kinds[name]) for name in plain]
    own += [
        (pattern(f".*?(?:{name})", "extra_config"), kinds[name])
        for name in kinds
        if name not in plain
    ]
    marks = (*gptq.MARKS, ".weight_packed", ".weight_scale", ".weight_scale_inv")
    return Scheme(marks, by_name(_read, usual, own), activations=_activations)
