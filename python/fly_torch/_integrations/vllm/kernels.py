"""vLLM's linear kernels, on `torch.ops.fly.linear`. They read the layer's own parameters."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import (
    EmulationNvFp4LinearKernel,
    MPLinearKernel,
    MxFp4LinearKernel,
    MxFp6LinearKernel,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8DynamicTokenSym,
    kMxfp4Dynamic,
    kMxfp6E2M3Dynamic,
    kMxfp6E2M3Static,
    kMxfp6E3M2Dynamic,
    kMxfp6E3M2Static,
    kMxfp8Dynamic,
)
from vllm.model_executor.parameter import permute_param_layout_
from vllm.model_executor.utils import replace_parameter

from fly_torch._formats.format import FLOATS
from fly_torch._formats.integer import int_format
from fly_torch._repack.repacked import Repacked
from fly_torch._repack.terms import NoRepackError

Verdict = tuple[bool, str | None]
# What a layer's graph takes from the values of its weights, which vLLM's cache key does not cover.
LAYOUTS: list[str] = []
_MXFP6 = {kMxfp6E2M3Static: "mxfp6_e2m3", kMxfp6E3M2Static: "mxfp6_e3m2"}
# By vLLM's key for a checkpoint's activations, the mode that rounds them as vLLM does.
DYNAMIC_MODES = {
    None: None,
    kMxfp4Dynamic: "_mxfp4_even",
    kMxfp6E2M3Dynamic: "_mxfp6_even",
    kMxfp6E3M2Dynamic: "_mxfp6_e3m2_even",
    kMxfp8Dynamic: "_mxfp8_ceil",
    kFp8DynamicTokenSym: "fp8",
    kFp8Dynamic128Sym: "_fp8_by_128",
}


def linear(
    x: Tensor,
    parts: Sequence[Tensor],
    format: str,
    bias: Tensor | None,
    shape: Sequence[int] | None = None,
    mode: str | None = None,
) -> Tensor:
    bias = bias if bias is None else bias.to(x.dtype)
    result: Tensor = torch.ops.fly.linear.default(x, parts, format, bias, shape, mode)
    return result


def _unwrap(layer: Any, *names: str) -> None:
    """In vLLM 0.32 this makes them plain parameters, as its own kernels do."""
    for name in names:
        replace_parameter(layer, name, getattr(layer, name).data)


def repack_parameters(
    layer: Any, names: list[str], format: str, shape: Sequence[int], prefix: str = ""
) -> tuple[list[str], str]:
    """As `repack_`. Gives the parameters that the product then reads, and their format."""
    try:
        new = Repacked([getattr(layer, name).data for name in names], format, shape, None)
    except NoRepackError:
        return names, format
    if new.order is not None:
        return names, format
    for name in names:
        replace_parameter(layer, name, getattr(layer, name).new_empty(0))
    held = [f"{prefix}repacked{position}" for position in range(len(new.parts))]
    for name, part in zip(held, new.parts, strict=True):
        replace_parameter(layer, name, part)
    LAYOUTS.append(new.format)
    return held, new.format


class FlyIntegerKernel(MPLinearKernel):  # type: ignore[misc]
    """vLLM hands over compressed-tensors' layout or its transpose, for GPTQ and AWQ too."""

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        kind, depth = config.weight_type, config.partition_weight_shape[0]
        if config.act_type not in FLOATS:
            return False, f"its activations are {config.act_type}"
        offset = 0 if config.zero_points else 1 << kind.size_bits - 1
        if not kind.is_integer() or kind.is_signed() or kind.size_bits > 8 or kind.bias != offset:
            return False, f"its weights are {kind}"
        if config.group_size != -1 and depth % config.group_size:
            return False, f"groups of {config.group_size} do not divide its {depth} columns"
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        self._format = int_format(self.config.weight_type.size_bits)
        self._shape = list(self.config.partition_weight_shape[::-1])
        self._names = [self.w_q_name, self.w_s_name, *[self.w_zp_name] * self.config.zero_points]

        def along_rows(parameter: Any) -> Tensor:
            rows: Tensor = permute_param_layout_(parameter, input_dim=1, output_dim=0).data
            # Quark pads its outputs to whole words.
            return rows[: self._shape[0]].contiguous()

        for name in self._names:
            self._transform_param(layer, name, along_rows)
        self._names, self._format = repack_parameters(layer, self._names, self._format, self._shape)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        parts = [getattr(layer, name) for name in self._names]
        return linear(x, parts, self._format, bias, self._shape)


class _MxKernel:
    _format: str

    def __init__(self, config: Any) -> None:
        self.config, self.mode = config, DYNAMIC_MODES[config.activation_quant_key]

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        if config.activation_quant_key not in DYNAMIC_MODES:
            return False, f"its activations are {config.activation_quant_key}"
        return True, None

    @classmethod
    def executed_activation_key(cls, activation_quant_key: object) -> object:
        return activation_quant_key

    def process_weights_after_loading(self, layer: Any) -> None:
        _unwrap(layer, "weight", "weight_scale")

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, [layer.weight, layer.weight_scale], self._format, bias, None, self.mode)


class FlyMxFp4Kernel(_MxKernel, MxFp4LinearKernel):  # type: ignore[misc]
    _format = "mxfp4"

    @classmethod
    def _supports_quant_scheme(cls, weight_key: object, activation_key: object) -> bool:
        """`can_implement` decides."""
        return True


class FlyMxFp6Kernel(_MxKernel, MxFp6LinearKernel):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._format = _MXFP6[config.weight_quant_key]

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        if config.weight_quant_key not in _MXFP6:
            return False, f"its weights are {config.weight_quant_key}"
        return super().can_implement(config)


class FlyNvFp4Kernel(EmulationNvFp4LinearKernel):  # type: ignore[misc]
    def __init__(self, config: Any, rounds: bool) -> None:
        super().__init__(config)
        self._rounds = rounds
        # The rows that each global scale covers, if there are several.
        self._widths: list[int] = []

    def keep_global_scales(self, layer: Any, scales: Tensor) -> None:
        """Of a fused layer's slices, before vLLM gives them all the same one."""
        slices = zip(scales.tolist(), layer.logical_widths, strict=True)
        runs = [[*run] for _, run in itertools.groupby(slices, lambda each: each[0])]
        self._widths = [sum(width for _, width in run) for run in runs] if len(runs) > 1 else []
        if self._widths:
            replace_parameter(layer, "slice_scales", scales.new_tensor([run[0][0] for run in runs]))
        LAYOUTS.append(str(self._widths))

    def process_weights_after_loading(self, layer: Any) -> None:
        _unwrap(layer, "weight", "weight_scale")
        if self._rounds:
            overall = layer.input_global_scale_inv.data.float().reciprocal().reshape(())
            replace_parameter(layer, "input_step", overall)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        mode, of_mode = ("_nvfp4", [layer.input_step]) if self._rounds else (None, [])

        def product(parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
            return linear(x, [*parts, *of_mode], "nvfp4", bias, None, mode)

        weight, scales, widths = layer.weight, layer.weight_scale, self._widths
        if not widths:
            return product([weight, scales, layer.weight_global_scale], bias)
        biases = [None] * len(widths) if bias is None else bias.split(widths)
        # Some releases of torch cannot trace `split` on vLLM's classes of parameter.
        slices = zip(
            weight.split_with_sizes(widths),
            scales.split_with_sizes(widths),
            layer.slice_scales.unbind(),
            biases,
            strict=True,
        )
        return torch.cat([product(each[:3], each[3]) for each in slices], -1)
