"""A layer becomes dense when an adapter is merged into it: packing the sum again would round most
of the adapter away. One that quantises its activations then holds that dense weight as its part."""

from typing import Any

from peft.tuners import mixed
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from transformers.pytorch_utils import Conv1D

from fly_torch._integrations.disguises import disguised, packed_layers, reveal
from fly_torch._integrations.wrapping import wrap_method
from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.packed import DENSE, Packed
from fly_torch._nn.slots import find_slot, place


def _merge(merge: Any, adapted: Any, *args: Any, **kwargs: Any) -> None:
    layers = packed_layers(adapted)
    kept = {name: each._activations for name, each in layers.items() if each._mode}
    for layer in layers.values():
        reveal(layer)
        layer.unpack_()
        layer.weight.requires_grad_(False)
        for module in adapted.modules():
            if hasattr(module, "fan_in_fan_out") and isinstance(layer, Conv1D):
                module.fan_in_fan_out = True
    try:
        merge(adapted, *args, **kwargs)
    finally:
        for name, activations in kept.items():
            weight = adapted.get_submodule(name).weight
            weight = weight.t() if find_slot(adapted, name).transposed else weight  # type: ignore[union-attr]
            place(adapted, name, PackedLinear([weight], DENSE)._quantizing(activations))


def _unmerge(unmerge: Any, adapted: Any, *args: Any, **kwargs: Any) -> None:
    if adapted.merged and any(each._mode for each in packed_layers(adapted).values()):
        _merge(unmerge, adapted, *args, **kwargs)
    else:
        unmerge(adapted, *args, **kwargs)


def _wrap_merges(kind: Any) -> None:
    """Any adapter may come to hold a packed layer: `quantize_` may run after it was attached."""
    for name, wrapper in (("merge", _merge), ("unmerge", _unmerge)):
        if kind is not BaseTunerLayer and name in vars(kind):
            wrap_method(kind, name, wrapper)
    for each in kind.__subclasses__():
        _wrap_merges(each)


def _on_subclass(kind: Any, /, **kwargs: Any) -> None:
    super(BaseTunerLayer, kind).__init_subclass__(**kwargs)
    _wrap_merges(kind)


def _unload(unload: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT unties a head whose weight is not the embedding's. Disguised, two packed ones agree."""
    with disguised(tuner.model):
        return unload(tuner, *args, **kwargs)


def _put_back(replace: Any, tuner: Any, parent: Any, name: str, new: Any, old: Any) -> None:
    """PEFT would also assign the layer its own weight."""
    if isinstance(new, Packed):
        setattr(parent, name, new)
    else:
        replace(tuner, parent, name, new, old)


def install() -> None:
    _wrap_merges(BaseTunerLayer)
    BaseTunerLayer.__init_subclass__ = classmethod(_on_subclass)  # type: ignore[assignment]
    wrap_method(BaseTuner, "_unload_and_optionally_merge", _unload)
    for tuner in (BaseTuner, mixed.MixedModel):
        wrap_method(tuner, "_replace_module", _put_back)
