"""Hands packed layers to transformers, which then loads, places and ties all tensors as usual."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fly_torch._nn.experts import PackedExperts
from fly_torch._nn.packed import Packed


@register_quantization_config("fly")
class FlyConfig(QuantizationConfigMixin):
    __module__ = "fly_torch._checkpoints.quantizer"

    def __init__(self, layers: dict[str, Packed] | None = None, **_: object) -> None:
        self.quant_method = "fly"  # type: ignore[assignment]
        self.layers = layers

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": "fly"}

    def __deepcopy__(self, _memo: object) -> "FlyConfig":
        return self


def _empty_twin(layer: Packed) -> Packed:
    twin = copy.copy(layer)
    twin._buffers, twin._parameters = dict(layer._buffers), dict(layer._parameters)
    return twin.to("meta")


@register_quantizer("fly")
class FlyQuantizer(HfQuantizer):
    __module__ = "fly_torch._checkpoints.quantizer"

    quantization_config: FlyConfig

    def __init__(self, quantization_config: FlyConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        if quantization_config.layers is None:
            raise ValueError("this model has packed layers: load it with fly_torch.from_pretrained")
        self.pre_quantized = True
        self._layers, quantization_config.layers = quantization_config.layers, None

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        dtype = torch.get_default_dtype()
        for name, layer in self._layers.items():
            parent, _dot, child = name.rpartition(".")
            owner = model.get_submodule(parent)
            if isinstance(getattr(owner, child, None), nn.Parameter):
                owner = PackedExperts(owner.alpha, owner.limit)
                model.set_submodule(parent, owner)
            owner.add_module(child, _empty_twin(layer).to(dtype))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """Layers that came from one stored tensor share it again."""
        loaded: dict[tuple[int, torch.device], Tensor] = {}
        for name, layer in self._layers.items():
            twin = model.get_submodule(name)
            key = layer.parts[0].data_ptr(), twin.part0.device
            twin.part0 = loaded.setdefault(key, twin.part0)
        self._layers = {}
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        """safetensors refuses tensors that share memory."""
        state, seen = model.state_dict(), set()
        for name in [name for name in state if name.endswith(".part0")]:
            if state[name].data_ptr() in seen:
                state[name] = state[name].clone()
            seen.add(state[name].data_ptr())
        return state, {}

    def is_serializable(self, *_: object) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
