"""Packed layers join a model while transformers loads it.

The dense weights that they stand for stay in the model, with no data, until transformers has
initialised and tied it: each architecture's own code for that expects to find them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import build_glob_alternation
from transformers.integrations.accelerate import get_device

from fly_torch._checkpoints import names
from fly_torch._checkpoints.stored import Layers


class Loading:
    """Of layers that are packed already. It hides their dense weights from transformers."""

    def __init__(self, model: Any, stored: Layers) -> None:
        self.model, self.stored = model, stored
        self.device_map: Any = None
        # The bytes that each dense weight takes once it is packed.
        self.sizes: dict[str, int] = {}
        self._offloaded: dict[str, dict[str, Tensor]] = {}
        self._hidden = stored.replaced_keys()
        for name, layer in stored.layers.items():
            key = stored.slot(name).weight
            self.sizes[key] = self.sizes.get(key, 0) + sum(part.nbytes for part in layer.parts)
        self._hook = model.register_state_dict_post_hook(lambda _, state, *__: self._hide(state))
        self._untie(self._hidden)
        # transformers calls it once the weights are in, and before it spreads them over devices.
        model.eval = self._install

    def _hide(self, state: dict[str, Tensor]) -> None:
        for key in self._hidden:
            state.pop(key, None)

    def _untie(self, keys: set[str]) -> None:
        """transformers would compare the values of two tied weights."""
        pairs = self.model.all_tied_weights_keys
        for target in [target for target, source in pairs.items() if {target, source} & keys]:
            if not {target, pairs[target]} <= keys:
                del pairs[target]

    def takes(self, _key: str) -> bool:
        """Whether a dense weight is packed as it arrives."""
        return False

    def conversions(self, transforms: list[Any]) -> list[Any]:
        routes = {key: self.stored.names.route(key) for key in self.stored.tensors}
        settled = {key: it.key for key, it in routes.items() if it and it.converter is None}
        ignored = self.model._keys_to_ignore_on_load_unexpected or ()
        self.model._keys_to_ignore_on_load_unexpected = {*ignored, f"^{names.TAKEN}$"}
        return names.with_settled(
            transforms, settled | dict.fromkeys(self.stored.taken, names.TAKEN)
        )

    def _install(self) -> Any:
        model, stored = self.model, self.stored
        del model.eval
        self._hook.remove()
        if any(isinstance(each, DTensor) for each in model.parameters()):
            raise ValueError(
                "transformers' parallel plans do not take packed layers: load the model whole, and "
                "use fly_torch.ColwiseParallel and fly_torch.RowwiseParallel"
            )
        slots = {name: stored.slot(name) for name in (*stored.layers, *stored.ties)}
        plan = model._get_dtype_plan(model.config.dtype)
        in_float32 = build_glob_alternation(list(plan))[0].search if plan else lambda _key: False
        dtypes = {
            name: torch.float32
            if in_float32(slot.weight)
            else model.get_parameter(slot.weight).dtype
            for name, slot in slots.items()
        }
        for name, layer in stored.layers.items():
            layer.to(self._device(slots[name].weight))
        for name, scales in stored.divisors.items():
            stored.divisors[name] = scales.to(self._device(f"{name}.scales"))
        stored.install(model)
        for name, dtype in dtypes.items():
            layer = model.get_submodule(name).to(dtype)
            self._offloaded[name] = layer.state_dict()
        # So that a model that is dense again is saved under its published names.
        model._weight_conversions = None
        return model.eval()

    def _device(self, key: str) -> Any:
        device_map = self.device_map if isinstance(self.device_map, dict) else {"": "cpu"}
        return get_device(device_map, key, valid_torch_device=True)

    def finish(self) -> None:
        """accelerate would look for an offloaded layer's tensors among those that it stored."""
        for name, state in self._offloaded.items():
            layer: nn.Module = self.model.get_submodule(name)
            hook: Any = getattr(layer, "_hf_hook", None)
            if getattr(hook, "offload", False):
                if "bias" in state and state["bias"].is_meta:
                    state["bias"] = hook.weights_map.dataset[self.stored.slot(name).bias]
                hook.weights_map = state
