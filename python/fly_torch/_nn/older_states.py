"""State dicts of the first release, whose `quantize_` chose other layers and kept less of them."""

from typing import Any

from torch import Tensor, nn

from fly_torch._nn.layers import CONV1D, PackedLinear
from fly_torch._nn.packed import RECORD, Packed, read_record


def was_packed(module: nn.Module) -> bool:
    """Whether that release packed layers of this class."""
    kind = type(module)
    return kind.forward is nn.Linear.forward or (kind.__module__, kind.__name__) == CONV1D


def _decode_keys(module: Any, state: dict[str, Tensor], prefix: str, *_more: object) -> None:
    if prefix + RECORD in state and "weight" in module._parameters:
        format, shape, count, _, mode = read_record(state.pop(prefix + RECORD), prefix + RECORD)
        if mode is not None:
            raise ValueError(f"{prefix}{RECORD} has activations={mode!r}, but its layer is dense")
        parts = [state.pop(f"{prefix}part{position}") for position in range(count)]
        weight = PackedLinear(parts, format, None, shape).to(module.weight.dtype).weight
        state[prefix + "weight"] = weight if isinstance(module, nn.Linear) else weight.t()


def accept_packed_keys(module: nn.Module) -> None:
    """For a layer that was packed then, and stays dense now."""
    if all(each.hook is not _decode_keys for each in module._load_state_dict_pre_hooks.values()):  # type: ignore[attr-defined]
        module.register_load_state_dict_pre_hook(_decode_keys)


def _extras(layer: Packed) -> dict[str, Tensor]:
    own = {*layer._stored_names(), "bias"}
    return {key: each for key, each in layer.state_dict().items() if key not in own}


def _keep_extras(layer: Packed, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    extras = {prefix + key: each for key, each in _extras(layer).items()}
    if prefix + RECORD in state and not any(key in state for key in extras):
        state.update(extras)


def accept_missing_extras(layer: Packed) -> None:
    """That release dropped a layer's tensors other than its weight and its bias."""
    if _extras(layer):
        layer.register_load_state_dict_pre_hook(_keep_extras)
