"""Makes `save_pretrained` write packed layers so that they are never misread.

It is wrapped for all models, since layers may have been packed through any of a model's modules.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_utils import ModuleUtilsMixin, PreTrainedModel

from fly_torch._checkpoints.quantizer import NEEDS_IMPORT, FlyConfig, FlyQuantizer, is_ours
from fly_torch._checkpoints.scaled import is_divided
from fly_torch._nn.activations import scale_names
from fly_torch._nn.packed import RECORD, Packed

_OWN_KEY = re.compile(rf"part\d+|order|{RECORD}")
_save_pretrained, _to_diff_dict = PreTrainedModel.save_pretrained, PreTrainedConfig.to_diff_dict


@contextlib.contextmanager
def _having(owner: object, name: str, value: object) -> Iterator[None]:
    """For None, the attribute is absent."""
    fields = vars(owner)
    before = {name: fields.pop(name)} if name in fields else {}
    fields |= {} if value is None else {name: value}
    try:
        yield
    finally:
        fields.pop(name, None)
        fields |= before


def _tied(packed: dict[str, Packed]) -> dict[str, str]:
    """For each layer that has an earlier one's very weight, that one."""
    first: dict[object, str] = {}
    sources = {}
    for name, layer in packed.items():
        tensors = [each for each in (*layer.parts, layer.order) if each is not None]
        places = [(it.data_ptr() or id(it), it.device, it.shape, it.dtype) for it in tensors]
        sources[name] = first.setdefault((layer.format, *layer._shape, *places), name)
    return {name: source for name, source in sources.items() if source != name}


def _is_repeated(packed: dict[str, Packed], layer: str, source: str | None, ending: str) -> bool:
    """Tied layers share their weight, but each has its own activations."""
    if source is None:
        return False
    return ending != RECORD or not (packed[layer]._mode or packed[source]._mode)


def _to_store(
    state: dict[str, Any], packed: dict[str, Packed], tied: dict[str, str]
) -> dict[str, Any]:
    """safetensors refuses tensors that share memory, as layers' code books do."""
    kept, seen = {}, set()
    for key, tensor in state.items():
        layer, _, ending = key.rpartition(".")
        is_weight = layer in packed and _OWN_KEY.fullmatch(ending)
        if not is_weight and not (layer in packed and ending in scale_names(packed[layer]._mode)):
            kept[key] = tensor
        elif not is_weight or not _is_repeated(packed, layer, tied.get(layer), ending):
            kept[key] = tensor.clone() if tensor.data_ptr() in seen else tensor
            seen.add(tensor.data_ptr())
    return kept


@functools.wraps(_save_pretrained)
def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
    modules = dict(self.named_modules(remove_duplicate=False))
    packed = {name: each for name, each in modules.items() if isinstance(each, Packed)}
    divided = [name for name, each in modules.items() if is_divided(each)]
    settings = getattr(self.config, "quantization_config", None)
    if getattr(self, "_hf_peft_config_loaded", False) or not (packed or is_ours(settings)):
        return _save_pretrained(self, *args, **kwargs)

    if packed and not isinstance(getattr(self, "hf_quantizer", None), FlyQuantizer | None):
        raise ValueError(
            f"this model has packed layers and those of {type(self.hf_quantizer).__name__}, and no "
            "checkpoint can have both: load it with fly_torch.from_pretrained before you pack it"
        )
    call = inspect.signature(_save_pretrained).bind(self, *args, **kwargs)
    # A model whose adapters were merged may be dense again.
    if packed or divided:
        tied = _tied(packed)
        settings = FlyConfig.of_saved(settings, tied=tied, divided=divided)
        state = call.arguments.get("state_dict") or self.state_dict()
        # The conversions back to published names would split and stack parts as if they were dense.
        call.arguments.update(state_dict=_to_store(state, packed, tied), save_original_format=False)
    else:
        settings = None
    with _having(self, "hf_quantizer", None), _having(self.config, "quantization_config", settings):
        return _save_pretrained(*call.args, **call.kwargs)


def _mark(config: Any, fields: dict[str, Any], settings: object) -> None:
    """Each part of a config is marked, since a class may load one tower by its part alone."""
    if is_ours(settings):
        fields.update(quantization_config=settings, transformers_weights=NEEDS_IMPORT)
    elif fields.get("transformers_weights") == NEEDS_IMPORT:
        del fields["transformers_weights"]
        if is_ours(fields.get("quantization_config")):
            del fields["quantization_config"]
    for key, part in vars(config).items():
        if isinstance(part, PreTrainedConfig) and isinstance(fields.get(key), dict):
            _mark(part, fields[key], settings)


@functools.wraps(_to_diff_dict)
def to_diff_dict(self: Any) -> dict[str, Any]:
    """transformers skips a method that it does not know, and would make up the missing weights.
    But it stops at a name for the weights' file that it cannot use, and shows that name."""
    fields = _to_diff_dict(self)
    _mark(self, fields, fields.get("quantization_config"))
    return fields


def _or_of_a_layer(name: str, of_layer: Callable[[Packed], object]) -> None:
    """transformers asks the first parameter. Where norms have no weights, none may be left."""
    of_parameters = getattr(ModuleUtilsMixin, name).fget

    def get(model: Any) -> object:
        try:
            return of_parameters(model)
        except StopIteration:
            return next(of_layer(each) for each in model.modules() if isinstance(each, Packed))

    setattr(ModuleUtilsMixin, name, property(get, doc=of_parameters.__doc__))


_or_of_a_layer("device", lambda layer: layer._device)
_or_of_a_layer("dtype", lambda layer: layer._dtype)
PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign]
PreTrainedConfig.to_diff_dict = to_diff_dict  # type: ignore[method-assign]
