"""Makes a diffusers model of a config, and fills it with what was read."""

import collections
from typing import Any

import accelerate
import diffusers
import torch
from diffusers.models.model_loading_utils import _determine_device_map
from torch import Tensor

from fly_torch._checkpoints.accounting import check_tensors, refuse_missing
from fly_torch._checkpoints.configs import check_depth
from fly_torch._checkpoints.dense_models import pack_loaded
from fly_torch._checkpoints.errors import NotPacked
from fly_torch._checkpoints.quantizer import FlyConfig
from fly_torch._checkpoints.repacking import repack_all
from fly_torch._checkpoints.stored import Layers
from fly_torch._formats.format import FLOATS
from fly_torch._nn.activations import CHECKPOINT, asked_for

Options = dict[str, Any]
# They say how diffusers would spend memory while it loads. We map the files.
_UNUSED_OPTIONS = ("low_cpu_mem_usage", "use_safetensors", "offload_state_dict", "disable_mmap")
_OPTIONS = ("device_map", "max_memory", "offload_folder", "output_loading_info")
_SPREADS = ("auto", "balanced", "balanced_low_0", "sequential")


def _take_dtype(options: Options, tensors: dict[str, Tensor]) -> torch.dtype:
    dtype, old_dtype = options.pop("dtype", None), options.pop("torch_dtype", None)
    dtype = dtype or old_dtype or torch.float32
    if dtype == "auto":
        dense = (each for key, each in tensors.items() if key.endswith((".weight", ".bias")))
        counts = collections.Counter(each.dtype for each in dense)
        return max(FLOATS[::-1], key=counts.__getitem__)
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in FLOATS:
        raise ValueError(f"expected dtype to be one of {FLOATS}, but got {dtype!r}")
    return dtype


class Builder:
    """`kind` is the class, if it is not the one that the config names."""

    def __init__(
        self, config: Options, tensors: dict[str, Tensor], options: Options, kind: Any = None
    ) -> None:
        name = config.get("_class_name")
        kind = kind or getattr(diffusers, str(name), None)
        if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
            raise ValueError(f"diffusers has no model {name!r}")
        self._dtype = _take_dtype(options, tensors)
        self._packing = options.pop("quantization_config", None)
        if not isinstance(self._packing, FlyConfig | None):
            raise ValueError(
                f"expected quantization_config to be a FlyConfig, but got {self._packing!r}"
            )
        self.activations: str | None = options.pop("activations", None)
        asked_for(self.activations, CHECKPOINT)
        self._options = {key: options.pop(key, None) for key in _OPTIONS}
        config = {key: value for key, value in config.items() if key != "quantization_config"}
        config |= {key: options.pop(key) for key in kind._get_init_keys(kind) if key in options}
        if unknown := [key for key, it in options.items() if it and key not in _UNUSED_OPTIONS]:
            raise TypeError(f"a packed diffusers model does not take the options {unknown}")
        check_depth(config, len(tensors))
        usual_dtype = torch.get_default_dtype()
        try:
            torch.set_default_dtype(self._dtype)
            with accelerate.init_empty_weights():
                self.model: Any = kind.from_config(config)
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError) as error:
            raise ValueError(f"the config describes no {kind.__name__}: {error!r}") from error
        finally:
            torch.set_default_dtype(usual_dtype)

    def _dtype_of(self, name: str) -> torch.dtype:
        in_float32 = set(self.model._keep_in_fp32_modules or ())
        return torch.float32 if in_float32.intersection(name.split(".")) else self._dtype

    def _fill(self, layers: Layers) -> None:
        state = {
            key: tensor.to(self._dtype_of(key)) if tensor.is_floating_point() else tensor
            for key, tensor in layers.tensors.items()
        }
        missing = self.model.load_state_dict(state, strict=False, assign=True).missing_keys
        refuse_missing(sorted(set(missing) - layers.replaced_keys()))
        layers.install(self.model)
        for name in layers.layers:
            self.model.get_submodule(name).to(self._dtype_of(name))

    def _place(self) -> None:
        devices, memory = self._options["device_map"], self._options["max_memory"]
        if isinstance(devices, dict) or devices in _SPREADS:
            devices = _determine_device_map(self.model, devices, memory, self._dtype)
            folder = self._options["offload_folder"]
            accelerate.dispatch_model(self.model, devices, offload_dir=folder)
        elif devices is not None:
            self.model.to(devices)

    def finish(self, layers: Layers, source: str, repack: bool) -> Any:
        layers.asked = self.activations
        layers.complete()
        check_tensors(layers)
        if not layers.layers and self._packing is None:
            raise NotPacked(
                f"{source} has no packed layer: give `quantization_config=fly_torch.FlyConfig(...)`"
                ", or load it with diffusers"
            )
        if repack:
            repack_all(layers.layers)
        self._fill(layers)
        if self._packing is not None:
            pack_loaded(self.model, self._packing._with(self.activations))
        self.model.eval().register_to_config(_name_or_path=source)
        self._place()
        report: Options = {f"{each}_keys": [] for each in ("missing", "unexpected", "mismatched")}
        wants_report = self._options["output_loading_info"]
        return (self.model, report | {"error_msgs": []}) if wants_report else self.model
