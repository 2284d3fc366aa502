"""FP8, as transformers, vLLM, FBGEMM, DeepSeek, Mistral and GPTQModel write it."""

import functools

import torch

from fly_torch._checkpoints.schemes import blocks, gptq, inputs
from fly_torch._checkpoints.schemes.layer import Found, Layer, Scheme, by_name
from fly_torch._checkpoints.schemes.settings import Settings
from fly_torch._checkpoints.stored import Layers
from fly_torch._formats.float8 import BLOCK, FLOAT8S
from fly_torch._formats.format import FLOATS
from fly_torch._nn.activations import Activations

# Each multiplies, whatever its name.
_SCALES = (".weight_scale_inv", ".weight_scale", ".qscale_weight")
# The tensors' dtypes tell what these do.
_HARMLESS = """activation_scheme activation_scale_ub act_per_tensor weight_per_tensor
    kv_cache_scheme fmt scale_fmt is_checkpoint_fp8_serialized export bits group_size packing_format
    extra_config store_dtype"""


def _rename_scales(stored: Layers) -> None:
    """DeepSeek's name is also that of other models' own parameters."""
    tensors = stored.tensors
    for name in [key.removesuffix(".scale") for key in tensors if key.endswith(".scale")]:
        weight = tensors.get(f"{name}.weight")
        if weight is not None and weight.element_size() == 1 and name + _SCALES[0] not in tensors:
            tensors[name + _SCALES[0]] = tensors.pop(f"{name}.scale")


def _read_blocks(layer: Layer, block: blocks.Block) -> Found:
    scales = next(filter(layer.has, _SCALES), _SCALES[0])
    return blocks.float8(layer, layer.codes(".weight", *FLOAT8S), scales, block)


def _read(choices: list[blocks.Block], layer: Layer) -> Found:
    if layer.take(".weight").dtype in (torch.int8, torch.float4_e2m1fn_x2):
        return blocks.mx(layer, "mxfp4", ".weight", next(filter(layer.has, _SCALES), _SCALES[0]))
    if layer.is_instance("Embedding"):
        choices = [*choices, blocks.TENSOR]
    return layer.by_first_that_fits(choices, _read_blocks)


def _activations(settings: Settings, layer: Layer) -> Activations:
    if settings.get("quant_method", "").lower() == "fbgemm_fp8":
        bound = settings.raw("activation_scale_ub") or 1200
        if type(bound) not in (int, float):
            raise inputs.cannot_follow("the activation_scale_ub", bound)
        return Activations("_capped_fp8", (torch.tensor(bound, dtype=torch.float32) / 448,))
    # Mistral calls static scales "tensor".
    kind = settings.get("activation_scheme", "dynamic").lower()
    if kind in ("static", "tensor"):
        return inputs.static_fp8(layer)
    if kind != "dynamic":
        raise inputs.cannot_follow("the activation_scheme", kind)
    if settings.raw("act_per_tensor"):
        raise inputs.cannot_follow("a dynamic scale for all rows, as by act_per_tensor", True)
    # Experts in FP4 have no block of their own, and take the inputs of the other layers.
    block = layer.kind or settings.block("weight_block_size") or (BLOCK, BLOCK)
    if block[1] == -1:
        return Activations("fp8")
    scales = layer.take(next(filter(layer.has, _SCALES)))
    rounds_up = scales.element_size() == 1 or settings.raw("scale_fmt") == "ue8m0"
    mode = f"_fp8_by_{block[1]}{'_ceil' * rounds_up}"
    mode = "_mxfp8_ceil" if mode == "_fp8_by_32_ceil" else mode
    return inputs.dynamic(mode, "activations in the groups of a weight_block_size of", [*block])


def _read_divided(layer: Layer, block: blocks.Block) -> Found:
    layer.replace(_SCALES[0], layer.take(_SCALES[0], *FLOATS).float().reciprocal())
    return _read_blocks(layer, block)


def _gptqmodels_block(settings: Settings, usual: blocks.Block) -> blocks.Block:
    settings.choice("weight_scale_semantics", "inverse", default="inverse")
    methods = {"tensor": blocks.TENSOR, "row": blocks.ROW, "block": usual}
    method = settings.choice("weight_scale_method", *methods, default="block")
    block = settings.block("weight_block_size") or methods[method]
    settings.finish(_HARMLESS, gptq.TUNING, "method format checkpoint_format pack_dtype meta")
    return block


def _by_gptqmodel(settings: Settings) -> Scheme:
    """Its scales have the others' name, but divide."""
    entries = gptq.dynamic(settings)
    usual = _gptqmodels_block(settings, blocks.ROW)
    own = [(regex, _gptqmodels_block(each, usual)) for regex, each in entries]
    return Scheme(_SCALES, by_name(_read_divided, usual, own))


def scheme(settings: Settings) -> Scheme:
    if settings.raw("weight_scale_semantics"):
        return _by_gptqmodel(settings)
    choices = [blocks.TENSOR, blocks.ROW]
    if block := settings.block("weight_block_size"):
        choices = [block]
    elif "weight_block_size" not in settings.values:
        # transformers then takes blocks, and vLLM one scale.
        choices += [blocks.MX if settings.raw("quant_method") == "mxfp8" else (BLOCK, BLOCK)]
    settings.choice("expert_dtype", "fp8", "fp4", default="fp8")
    settings.finish(_HARMLESS, gptq.TUNING)
    activations = functools.partial(_activations, settings)
    return Scheme(_SCALES, functools.partial(_read, choices), _rename_scales, activations)
