"""Keeps the memory of training on a packed base small."""

from typing import Any

from peft.tuners.lora.dora import DoraLinearLayer
from transformers import PreTrainedModel

from fly_torch._integrations.disguises import packed_layers
from fly_torch._integrations.wrapping import wrap_method
from fly_torch._nn.packed import Packed


def _dora(
    forward: Any, self: Any, x: Any, *, base_layer: Any, base_result: Any = None, **kwargs: Any
) -> Any:
    """After dropout, DoRA would multiply by the decoded weight, which autograd then keeps."""
    if isinstance(base_layer, Packed):
        base_result = base_layer.forward(x) if base_result is None else base_result
        # It was attached to a `Conv1D` that was packed since.
        if self.fan_in_fan_out:
            self.fan_in_fan_out = False
    return forward(self, x, base_layer=base_layer, base_result=base_result, **kwargs)


class _IsPacked:
    """A default that a model's own attribute overrides."""

    def __get__(self, model: Any, _owner: type) -> bool:
        return model is not None and bool(packed_layers(model))


def install() -> None:
    wrap_method(DoraLinearLayer, "forward", _dora)
    # `prepare_model_for_kbit_training` turns on gradient checkpointing, and leaves dtypes alone,
    # only for the libraries that it knows. It may be imported by name before we could wrap it, so
    # we answer to this flag, which nothing else reads.
    PreTrainedModel.hqq_quantized = _IsPacked()  # type: ignore[attr-defined]
