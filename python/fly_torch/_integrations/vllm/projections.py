"""Where each of vLLM's methods for experts keeps a projection, and which format it is in.

A reader takes the method, the layer, and "w13" (gate and up) or "w2" (down).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, modelopt, moe_wna16, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4,
    compressed_tensors_moe_w4a4_nvfp4,
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.quark import quark_moe
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8StaticTensorSym,
    kNvfp4Dynamic,
)
from vllm.model_executor.utils import replace_parameter

from fly_torch._checkpoints.repacking import repacked
from fly_torch._formats.integer import int_format
from fly_torch._integrations.vllm.kernels import DYNAMIC_MODES, repack_parameters
from fly_torch._nn.activations import one_if_equal
from fly_torch._nn.layers import PackedLinear
from fly_torch._ops.checks import weight_shape

_MODES = DYNAMIC_MODES | {kFp8StaticTensorSym: "_static_fp8", kNvfp4Dynamic: "_nvfp4"}


class Projection(NamedTuple):
    format: str
    # The layer's parameters that the product reads, the mode's last.
    names: list[str]
    shape: list[int] | None = None
    mode: str | None = None
    # The parameter that has what each expert's up half lacks, under the gate's global scale.
    up_factors: str | None = None


def activation_key(method: Any) -> object:
    if hasattr(method, "use_a16"):
        is_per_token = method.per_token_activation
        return None if method.use_a16 else "by token" if is_per_token else kNvfp4Dynamic
    return getattr(method, "activation_quant_key", getattr(method, "activation_key", None))


def can_read(method: Any) -> bool:
    return type(method) in READERS and activation_key(method) in _MODES


def _keep(layer: Any, name: str, tensor: Tensor) -> str:
    replace_parameter(layer, name, tensor.contiguous())
    return name


def _input_step(layer: Any, side: str, stored: Tensor) -> str:
    """Gate and up take the larger. An expert that calibration never reached takes the largest."""
    stored = stored.float().reshape(len(stored), -1)
    steps = stored.where(stored.isfinite(), 0).amax(1)
    if not steps.max() > 0:
        raise ValueError(f"{layer.layer_name}: no expert has a positive scale for its input")
    return _keep(layer, f"{side}_input_step", one_if_equal(steps.where(steps > 0, steps.max())))


def _mx(codes: str, method: Any, layer: Any, side: str) -> Projection:
    format = "mxfp4" if "mxfp4" in method.weight_dtype else method.weight_dtype
    names, mode = [f"{side}_{codes}", f"{side}_weight_scale"], _MODES[activation_key(method)]
    if mode == "_static_fp8":
        names.append(_input_step(layer, side, getattr(layer, f"{side}_input_scale").data))
    return Projection(format, names, None, mode)


def _nvfp4(stored: tuple[str, str, str], method: Any, layer: Any, side: str) -> Projection:
    def multipliers(name: str) -> Tensor:
        scales: Tensor = getattr(layer, f"{side}_{name}").data.float()
        return scales.reciprocal() if "global" in name else scales

    codes, of_weight, of_input = stored
    overall = multipliers(of_weight)
    gate, up = overall.reshape(len(overall), -1)[:, [0, -1]].unbind(1)
    names = [f"{side}_{codes}", f"{side}_weight_scale", _keep(layer, f"{side}_overall", gate)]
    if mode := _MODES[activation_key(method)]:
        names.append(_input_step(layer, side, multipliers(of_input)))
    factors = None if torch.equal(gate, up) else _keep(layer, f"{side}_up_factors", up / gate)
    return Projection("nvfp4", names, None, mode, factors)


def _integers(layer: Any, side: str, bits: int, parts: dict[str, Tensor]) -> Projection:
    """The parts, in compressed-tensors' layout, replace the parameters of their names."""
    names = [_keep(layer, f"{side}_{name}", each) for name, each in parts.items()]
    shape = list(weight_shape([*parts.values()], int_format(bits), None))
    names, format = repack_parameters(layer, names, int_format(bits), shape, f"{side}_")
    return Projection(format, names, shape)


def _stored(layer: Any, side: str, *names: str) -> dict[str, Tensor]:
    return {name: getattr(layer, f"{side}_{name}").data for name in names}


def _compressed_tensors(method: Any, layer: Any, side: str) -> Projection:
    names = ["weight_packed", "weight_scale", *["weight_zero_point"] * (not method.symmetric)]
    return _integers(layer, side, method.num_bits, _stored(layer, side, *names))


def _gptq(method: Any, layer: Any, side: str) -> Projection:
    """vLLM takes only symmetric ones."""
    parts = {name: each.mT for name, each in _stored(layer, side, "qweight", "scales").items()}
    return _integers(layer, side, method.quant_config.quant_type.size_bits, parts)


def _awq(_method: Any, layer: Any, side: str) -> Projection:
    stored = _stored(layer, side, "qweight", "qzeros", "scales")
    parts = repacked(PackedLinear([*stored.values()], "awq")).parts
    return _integers(
        layer, side, 4, dict(zip(("qweight", "scales", "qzeros"), parts, strict=False))
    )


def _in_bytes(method: Any, layer: Any, side: str) -> Projection:
    """GPTQ and AWQ, where Marlin does not take them."""
    parts = _stored(layer, side, "qweight", "scales", *["qzeros"] * method.quant_config.has_zp)
    parts["qweight"] = parts["qweight"].view(torch.int32)
    if "qzeros" in parts:
        parts["qzeros"] = parts["qzeros"].mT.contiguous().view(torch.int32).mT
    return _integers(layer, side, method.quant_config.weight_bits, parts)


_by = functools.partial
READERS: dict[type, Callable[[Any, Any, str], Projection]] = {
    mxfp4.GptOssMxfp4MoEMethod: _by(_mx, "weight"),
    quark_moe.QuarkOCP_MX_MoEMethod: _by(_mx, "weight"),
    mxfp4.PackedMxfp4MoEMethod: _by(_mx, "weight_packed"),
    compressed_tensors_moe_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod: _by(
        _mx, "weight_packed"
    ),
    compressed_tensors_moe_w4a4_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod: _by(
        _nvfp4, ("weight_packed", "weight_global_scale", "input_global_scale")
    ),
    modelopt.ModelOptNvFp4FusedMoE: _by(_nvfp4, ("weight", "weight_scale_2", "input_scale")),
    quark_moe.QuarkNvfp4MoEMethod: _by(_nvfp4, ("weight", "weight_scale_2", "input_scale_2")),
    compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod: _compressed_tensors,
    auto_gptq.AutoGPTQMoEMethod: _gptq,
    auto_awq.AutoAWQMoEMethod: _awq,
    moe_wna16.MoeWNA16Method: _in_bytes,
}
