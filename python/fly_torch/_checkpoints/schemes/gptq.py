"""GPTQ, as AutoGPTQ, GPTQModel, Optimum and AutoRound write it."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme, by_name, overwrite
from fly_torch._checkpoints.schemes.settings import Settings, pattern, unsupported
from fly_torch._formats.bits import pack, unpack
from fly_torch._formats.format import FLOATS
from fly_torch._formats.integer import gptq_zeros, int_format

MARKS = (".qweight", ".qzeros")
# How the codes were searched for, and which kernel ran them. The zero points are always stored.
TUNING = """sym symmetric zero_point damp_percent damp_auto_increment true_sequential static_groups
    act_group_aware mse dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize lm_head
    model_name_or_path model_file_base_name backend use_cuda_fp16 use_exllama disable_exllama
    disable_exllamav2 exllama_config max_input_length device parallel_packing activation amp
    autoround_version enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning
    use_quant_input gradient_accumulate_steps iters lr minmax_lr low_gpu_mem_usage nsamples
    n_samples seqlen train_bs scale_dtype quant_block_list to_quant_block_names enable_alg_ext
    act_bits act_data_type act_group_size act_sym act_dynamic static_kv_dtype static_kv_granularity
    static_attention_dtype static_attention_granularity attention_input_activations data_type v2
    v2_alpha v2_memory_device gptaq foem hessian fallback failsafe moe weight_only offload_to_disk
    offload_to_disk_path pack_impl mock_quantization calibration hyb_act smooth smoother
    enable_full_range enable_torch_compile low_cpu_mem_usage nblocks n_blocks supported_types
    model_free"""
WIDTHS = range(2, 9)
# The others become compressed-tensors' layout.
OWN_WIDTHS = (2, 3, 4, 8)
_VERSIONS = {"gptq": 1, "gptq_v2": 2, "gptq_p": 2}
_WORDS = {"int32": torch.int32, "int16": torch.int16, "int8": torch.int8, "int64": torch.int64}


class Gptq(NamedTuple):
    bits: int
    # None leaves it to the tensors.
    group_size: int | None
    version: int
    act_order: bool = False
    word: torch.dtype = torch.int32
    # The major version of GPTQModel, if that wrote it.
    writer: int | None = None
    # The widths whose bits lie in planes.
    planar: tuple[int, ...] = ()


def count_groups(layer: Layer, group_size: int | None, scales: str) -> int:
    if group_size is None:
        return max([1, *layer.take(scales).shape[-2:-1]])
    return 1 if group_size == -1 else -(-layer.depth // group_size)


def group_indices(layer: Layer, suffix: str, groups: int, size: int, needed: bool) -> list[Tensor]:
    """None where the groups are equal and in order: a kernel then reads each scale only once."""
    is_stored = layer.has(suffix) and layer.take(suffix).numel() > 0
    if is_stored or (needed and groups > 1):
        found = layer.take(suffix, torch.int32, torch.int64, shape=(*layer.experts, layer.depth))
        if (least := int(found.min())) < 0 or (most := int(found.max())) >= groups:
            bad = least if least < 0 else most
            raise ValueError(f"its {suffix[1:]} names the group {bad}, but there are {groups}")
    elif groups * size <= layer.depth or groups == 1:
        return []
    else:
        found = (torch.arange(layer.depth, dtype=torch.int32) // size).expand(*layer.experts, -1)
    is_even = layer.depth % groups == 0
    if is_even and (found == torch.arange(layer.depth) // (layer.depth // groups)).all():
        return []
    return [found]


def less_one_each(qzeros: Tensor, kind: Gptq) -> Tensor:
    """GPTQModel subtracts from whole words, so that a zero point of 0 borrows from the next. Before
    its version 7, it took 4 from those of 3 bits."""
    bits, width = kind.bits, 8 * qzeros.element_size()
    if kind.writer is None or kind.version == 2 or (8 % bits and kind.writer >= 7):
        return qzeros
    count = -(-qzeros.shape[-1] * width // bits)
    taken = pack(qzeros.new_full([count], 4 if bits == 3 else 1, dtype=torch.uint8), bits)
    zeros = unpack(qzeros + taken[: qzeros.shape[-1] * width // 8].view(qzeros.dtype), bits)
    return overwrite(qzeros, pack(zeros - 1 & (1 << bits) - 1, bits).view(qzeros.dtype))


def _from_planes(words: Tensor, bits: int) -> Tensor:
    """Each 32 codes have their low 4 bits first, then 2, then 1: those that add up to `bits`."""
    widths = [each for each in (4, 2, 1) if bits & each]
    planes = words.unflatten(-1, (-1, bits)).split(widths, -1)
    codes = torch.zeros((), dtype=torch.uint8)
    for width, plane in zip(widths[::-1], planes[::-1], strict=True):
        codes = codes << width | unpack(plane, width)
    return pack(codes.flatten(-2), bits).contiguous().view(torch.int32)


def _whole_words(layer: Layer, kind: Gptq) -> None:
    sides = layer.rows | layer.depth
    if kind.word != torch.int32 and (8 % kind.bits or sides * kind.bits % 32):
        raise ValueError(f"a pack_dtype of {kind.word} needs 2, 4 or 8 bits that fill int32s")
    if (kind.bits in kind.planar or kind.bits not in OWN_WIDTHS) and sides % 32:
        raise ValueError(f"codes of {kind.bits} bits need sides that are multiples of 32")


def format_of(kind: Gptq) -> str:
    return f"{'gptq' if kind.version == 1 else 'gptq_v2'}_int{kind.bits}"


def read(layer: Layer, kind: Gptq) -> Found:
    def words(count: int) -> int:
        return -(-count * kind.bits // (8 * kind.word.itemsize))

    if is_table := layer.is_instance("Embedding"):
        layer.rows, layer.depth = layer.shape[::-1]
    experts, groups = layer.experts, count_groups(layer, kind.group_size, ".scales")
    qweight = layer.take(".qweight", kind.word, shape=(*experts, words(layer.depth), layer.rows))
    scales = layer.take(".scales", *FLOATS, shape=(*experts, groups, layer.rows))
    qzeros = layer.take(".qzeros", kind.word, shape=(*experts, groups, words(layer.rows)))
    # The libraries' default matters only where the last group is short.
    size = kind.group_size or 128 * (groups == -(-layer.depth // 128))
    g_idx = group_indices(layer, ".g_idx", groups, size, kind.act_order)
    _whole_words(layer, kind)
    if kind.bits in kind.planar:
        qweight = overwrite(qweight, _from_planes(qweight.mT, kind.bits).mT)
        qzeros = overwrite(qzeros, _from_planes(qzeros, kind.bits))
    else:
        qzeros = less_one_each(qzeros, kind)
    if kind.word != torch.int32:
        qweight = overwrite(qweight, qweight.mT.contiguous().view(torch.int32).mT)
        qzeros = qzeros.clone().view(torch.int32)
    if kind.bits in OWN_WIDTHS and not is_table:
        return format_of(kind), [qweight, qzeros, scales, *g_idx]
    zeros = gptq_zeros(unpack(qzeros, kind.bits), kind.bits, kind.version)
    qzeros = pack(zeros, kind.bits).view(torch.int32)
    if not is_table:
        turned = [overwrite(each, each.mT) for each in (qweight, scales, qzeros)]
        return int_format(kind.bits), turned + g_idx
    if kind.bits not in OWN_WIDTHS:
        raise unsupported("for an embedding, the bit width", kind.bits, OWN_WIDTHS)
    return f"fly.gptq_table_int{kind.bits}", [qweight, qzeros, scales, *g_idx]


def _kind(settings: Settings, usual: Gptq) -> Gptq:
    word = str(usual.word).removeprefix("torch.")
    names = [prefix + each for prefix in ("", "torch.") for each in _WORDS]
    word = settings.choice("pack_dtype", *names, default=word).removeprefix("torch.")
    kind = usual._replace(
        bits=settings.bits("bits|w_bit|wbits", *WIDTHS, default=usual.bits or None),
        group_size=settings.group_size("group_size|q_group_size", usual.group_size),
        act_order=settings.get("desc_act", usual.act_order),
        word=_WORDS[word],
    )
    settings.finish(TUNING)
    return kind


def dynamic(settings: Settings) -> list[tuple[re.Pattern[str], Settings]]:
    """GPTQModel's settings for the layers whose names match. "-:" marks those that it left."""
    return [
        (pattern(text.removeprefix("+:"), "dynamic"), each)
        for text, each in settings.sections("dynamic").items()
        if not text.startswith("-:")
    ]


def kinds(settings: Settings) -> tuple[Gptq, list[tuple[re.Pattern[str], Gptq]]]:
    """The usual one, and those of the layers whose names match."""
    settings.choice("method", "gptq", default="gptq")
    format = settings.choice("checkpoint_format|format", *_VERSIONS, default="gptq")
    writers = str(settings.section("meta").raw("quantizer")).lower()
    writer = int(found[1] or 0) if (found := re.search(r"gptqmodel:?(\d{0,9})", writers)) else None
    entries = dynamic(settings)
    planar: tuple[int, ...] = (3, 5, 6, 7) if format == "gptq_p" else (5, 6, 7)
    if settings.raw("provider") == "auto-round":
        planar, writer = (), None
    usual = _kind(settings, Gptq(0, None, _VERSIONS[format], writer=writer, planar=planar))
    return usual, [(regex, _kind(each, usual)) for regex, each in entries]


def scheme(settings: Settings) -> Scheme:
    return Scheme(MARKS, by_name(read, *kinds(settings)))
