"""The GPTQ and AWQ layers that never reach vLLM's choice of a kernel."""

from fractions import Fraction
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQLinearMethod
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_linear_quant_method
from vllm.model_executor.utils import replace_parameter
from vllm.scalar_type import ScalarType

from fly_torch._checkpoints.repacking import repacked
from fly_torch._checkpoints.schemes import gptq
from fly_torch._checkpoints.schemes.settings import Settings, unsupported
from fly_torch._integrations.vllm.kernels import LAYOUTS, linear, repack_parameters
from fly_torch._nn.layers import PackedLinear

_QKV = {"q": 0, "k": 1, "v": 2}


class _Repacking:
    """Keeps a repacked layer's parts in the parameters that they came from."""

    def _hold(self, layer: Any, parts: list[Tensor], format: str) -> None:
        packed = repacked(PackedLinear(parts, format))
        self._format, self._shape = packed.format, packed._shape
        self._names = ["qweight"] + [
            "scales" if part.is_floating_point() else "g_idx" if part.ndim == 1 else "qzeros"
            for part in packed.parts[1:]
        ]
        for name, part in zip(self._names, packed.parts, strict=True):
            replace_parameter(layer, name, part)
        self._names, self._format = repack_parameters(layer, self._names, self._format, self._shape)
        self._has_order = packed.order is not None
        if self._has_order:
            replace_parameter(layer, "order", packed.order)
        LAYOUTS.append(f"{self._format} {self._names} {self._has_order}")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x = x.index_select(-1, layer.order) if self._has_order else x
        parts = [getattr(layer, name) for name in self._names]
        return linear(x, parts, self._format, bias, self._shape)


class FlyAwqMethod(_Repacking, AutoAWQLinearMethod):  # type: ignore[misc]
    def process_weights_after_loading(self, layer: Any) -> None:
        self._hold(layer, [layer.qweight.data, layer.qzeros.data, layer.scales.data], "awq")


class FlyGptqMethod(_Repacking, LinearMethodBase):  # type: ignore[misc]
    def __init__(self, config: "FlyGptqConfig") -> None:
        self.quant_config = config

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
        **_: Any,
    ) -> None:
        config, depth = self.quant_config, input_size_per_partition
        rows, bits = sum(output_partition_sizes), config.weight_bits
        if any(each * bits % 32 for each in (depth, *output_partition_sizes)):
            raise ValueError(
                f"{layer.prefix}: codes of {bits} bits do not fill whole words in a share of "
                f"{output_partition_sizes} x {depth}. Try a smaller tensor-parallel size"
            )
        size = input_size if config.group_size == -1 else config.group_size
        # Else this rank's columns may be in any group, and it holds them all.
        owns_groups = not config.desc_act and depth % size == 0
        groups = depth // size if owns_groups else -(-input_size // size)
        first = layer.tp_rank * depth if depth < input_size else 0
        self._first_group = first // size if owns_groups else 0

        def add(name: str, kind: Any, data: Tensor, **more: Any) -> None:
            made = kind(data=data, output_dim=1, weight_loader=weight_loader, **more)
            layer.register_parameter(name, made)

        packing = {"packed_factor": Fraction(32, bits) if 32 % bits else 32 // bits}
        words = torch.empty(depth * bits // 32, rows, dtype=torch.int32)
        zeros = torch.empty(groups, rows * bits // 32, dtype=torch.int32)
        scales = torch.empty(groups, rows, dtype=params_dtype)
        shared = parameter.PackedvLLMParameter
        add("qweight", shared, words, input_dim=0, packed_dim=0, **packing)
        if owns_groups:
            add("qzeros", shared, zeros, input_dim=0, packed_dim=1, **packing)
            add("scales", parameter.GroupQuantScaleParameter, scales, input_dim=0)
        else:
            add("qzeros", parameter.PackedColumnParameter, zeros, packed_dim=1, **packing)
            add("scales", parameter.ChannelQuantScaleParameter, scales)

        def load_groups(held: Tensor, stored: Tensor, slices: Any = None) -> None:
            chosen = slice(None) if slices is None else _QKV.get(slices, slices)
            chosen = [*chosen] if isinstance(chosen, tuple) else chosen
            held.data[chosen] = stored[first : first + depth].to(held.device, held.dtype)

        # One row for each slice of a fused layer. An act-order that is not loaded names no group.
        in_order = torch.arange(first, first + depth, dtype=torch.int32) // size
        g_idx = (in_order.fill_(-1) if config.desc_act else in_order).repeat(
            len(output_partition_sizes), 1
        )
        layer.register_parameter(
            "g_idx", parameter.BasevLLMParameter(data=g_idx, weight_loader=load_groups)
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        kind = self.quant_config.kind._replace(bits=self.quant_config.weight_bits)
        g_idx, groups = layer.g_idx.data[0] - self._first_group, len(layer.scales)
        if g_idx.min() < 0 or g_idx.max() >= groups:
            raise ValueError(f"{layer.prefix}: its g_idx is missing, or names a group that is not")
        if (layer.g_idx.data != layer.g_idx.data[0]).any():
            raise ValueError(f"{layer.prefix}: vLLM fuses layers whose g_idx differ")
        parts = [layer.qweight.data, gptq.less_one_each(layer.qzeros.data, kind), layer.scales.data]
        in_order = torch.arange(groups, device=g_idx.device).repeat_interleave(len(g_idx) // groups)
        parts += [] if torch.equal(g_idx.long(), in_order) else [g_idx]
        self._hold(layer, parts, gptq.format_of(kind))


class FlyGptqConfig(AutoGPTQConfig):  # type: ignore[misc]
    TYPE_MAP: ClassVar = {
        (bits, is_symmetric): ScalarType.uint(bits, 0)
        for bits in gptq.OWN_WIDTHS
        for is_symmetric in (False, True)
    }

    def __init__(self, settings: dict[str, Any]) -> None:
        self.kind, own = gptq.kinds(Settings(settings))
        for kind in (self.kind, *(each for _, each in own)):
            if kind.bits not in gptq.OWN_WIDTHS or kind.bits in kind.planar:
                raise unsupported("in vLLM, the packing of codes of width", kind.bits)
            if kind.word != torch.int32:
                raise unsupported("in vLLM, the pack_dtype", kind.word, [torch.int32])
        super().__init__(
            weight_bits=self.kind.bits,
            group_size=self.get_from_keys(settings, ["group_size"]),
            desc_act=False,
            is_sym=False,
            lm_head_quantized=settings.get("lm_head", False),
            dynamic={},
            full_config=settings,
            modules_in_block_to_quantize=settings.get("modules_in_block_to_quantize"),
        )
        # vLLM's constructor would refuse these two.
        self.desc_act, self.dynamic = self.kind.act_order, settings.get("dynamic") or {}

    def get_checkpoint_weight_mapper(self) -> Any:
        """vLLM's own drops every g_idx."""
        return type(super().get_checkpoint_weight_mapper())()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            raise ValueError(
                f"{prefix}: neither vLLM nor fly-torch serves GPTQ experts with an act-order, "
                "zero points, or 2 or 3 bits"
            )
        return get_linear_quant_method(self, layer, prefix, FlyGptqMethod)
