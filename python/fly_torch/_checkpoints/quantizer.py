"""The quantiser that transformers knows as "fly". Pickles name its classes by this path.

This is imported while transformers is, so it imports the rest when it is first used.
"""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fly_torch._formats import find_format
from fly_torch._nn.activations import CHECKPOINT, asked_for

NEEDS_IMPORT = "these weights are packed: `import fly_torch` before you load them"
# Since 2, tensors have the model's own names, and none is converted.
_VERSION = 2
_TYPES: dict[str, type] = {"format": str, "skip": list, "embeddings": bool, "version": int}
_TYPES |= {"tied": dict, "divided": list, "activations": str}


def is_ours(settings: object) -> bool:
    is_stored = isinstance(settings, dict) and settings.get("quant_method") == "fly"
    return is_stored or isinstance(settings, FlyConfig)


@register_quantization_config("fly")
class FlyConfig(QuantizationConfigMixin):
    """As `quantization_config`, it has transformers' `from_pretrained` pack each layer as it is
    loaded. The arguments are those of `quantize_`."""

    format: str | None = None
    skip: Iterable[str] = ()
    embeddings = False
    activations: str | None = None
    version = 1
    # For each layer that is not stored, the one whose parts it shares.
    tied: Mapping[str, str] = MappingProxyType({})
    # The modules whose outputs are divided by their `scales`.
    divided: Iterable[str] = ()
    # On its way from `fly_torch.from_pretrained` to the quantiser.
    _checkpoint: Any = None

    def __init__(
        self,
        format: str,
        skip: Iterable[str] = (),
        embeddings: bool = False,
        activations: str | None = None,
    ) -> None:
        asked_for(activations)
        if find_format(format).encode is None:
            raise ValueError(f"expected a format that can be quantised to, but got {format!r}")
        self.quant_method = "fly"  # type: ignore[assignment]
        self.format, self.embeddings, self.activations = format, embeddings, activations
        self.skip = [skip] if isinstance(skip, str) else list(skip)

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if (version := config_dict.get("version", 1)) not in (1, _VERSION):
            raise ValueError(
                f"quantization_config has version {version!r}, and this fly-torch reads up to "
                f"{_VERSION}: upgrade it"
            )
        for key, value in config_dict.items():
            if key != "quant_method" and not isinstance(value, _TYPES.get(key, ())):
                raise ValueError(f"quantization_config has {key} of {value!r}, which is unknown")
        settings = cls.__new__(cls)
        vars(settings).update(config_dict, quant_method="fly")
        return (settings, kwargs) if return_unused_kwargs else settings

    @classmethod
    def of_saved(cls, settings: object, **fields: object) -> Any:
        before = settings.to_dict() if isinstance(settings, FlyConfig) else {}
        return cls.from_dict(before | fields | {"version": _VERSION})

    def _with(self, activations: str | None) -> Any:
        """With those of `from_pretrained`. A dense checkpoint has none of its own."""
        if activations in (None, CHECKPOINT):
            return self
        return self.from_dict(self.to_dict() | {"activations": activations})

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": "fly"} | {key: it for key in _TYPES if (it := vars(self).get(key))}

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()

    def __deepcopy__(self, _memo: object) -> "FlyConfig":
        return self


@register_quantizer("fly")
class FlyQuantizer(HfQuantizer):
    """Its work is done by a `loading.Loading`, which lives only as long as that takes."""

    quantization_config: FlyConfig
    _loading: Any = None
    _files: list[str] | None = None

    def __init__(self, quantization_config: FlyConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._checkpoint = vars(quantization_config).pop("_checkpoint", None)
        self.pre_quantized = self.pre_quantized or self._checkpoint is not None
        if not self.pre_quantized and quantization_config.format is None:
            raise ValueError("expected quantization_config to have a format")

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """It is called again with a device map that transformers has worked out."""
        self._device_map = device_map
        if self._loading:
            self._loading.device_map = device_map

    def update_attn_implementation(self, config: Any) -> Any:
        """No other hook sees the config before the files are looked for."""
        from fly_torch._checkpoints.configs import without_settings

        return without_settings(config, NEEDS_IMPORT)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._files = kwargs.get("checkpoint_files") or []

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """It is called again for each adapter that is loaded later."""
        if self._files is None:
            return weight_conversions
        self._loading = self._start(model, self._files, weight_conversions)
        self._loading.device_map = self._device_map
        self._checkpoint = self._files = None
        return self._loading.conversions(weight_conversions)  # type: ignore[no-any-return]

    def _start(self, model: Any, files: list[str], transforms: list[Any]) -> Any:
        from fly_torch._checkpoints import accounting, loading, packing, saved
        from fly_torch._checkpoints.safetensors_files import map_tensors
        from fly_torch._checkpoints.stored import Layers

        if self._checkpoint is not None:
            return loading.Loading(model, self._checkpoint)
        settings = self.quantization_config
        files = [each for each in files if each.endswith(".safetensors")]
        tensors = map_tensors(files)
        is_packed = self.pre_quantized and saved.has_layers(tensors)
        stored = Layers(model, tensors, is_packed and settings.version > 1, transforms)
        stored.files = files
        if not self.pre_quantized:
            return packing.Packing(model, stored, settings)
        if not is_packed:
            raise ValueError(
                "the config says that the weights are packed, but no safetensors file has a packed "
                "layer: remove its quantization_config"
            )
        saved.read_layers(settings, stored)
        stored.tie_absent()
        # Another class may want a new head, and transformers makes one up.
        if type(model).__name__ in (model.config.architectures or ()):
            accounting.check_weights_present(stored)
        return loading.Loading(model, stored)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return bool(self._loading and self._loading.takes(param_name))

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        size = self._loading.sizes.get(param_name) if self._loading else None
        return float(size / param.numel() if size else param.element_size())

    def get_quantize_ops(self) -> Any:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._loading.finish()
        self._loading = None
        model.config.quantization_config = FlyConfig.of_saved(self.quantization_config)
        return model

    def is_serializable(self, *_: object) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
