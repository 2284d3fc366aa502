"""diffusers saves packed models so that it cannot misread them, and opens them again."""

import contextlib
import json
import os
from typing import Any, NoReturn

from diffusers.configuration_utils import ConfigMixin
from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from fly_torch._integrations.disguises import packed_layers
from fly_torch._integrations.wrapping import wrap_method


class _IsPacked(ValueError):
    """It stands for our settings' class, and so stops diffusers as soon as that meets them."""

    @classmethod
    def from_dict(cls, _settings: object) -> NoReturn:
        raise cls("this model is packed: load it with from_pretrained")


def _marked_config(to_json_string: Any, model: Any) -> str:
    """diffusers raises on a method that it does not know. Unmarked, it would make up weights."""
    text: str = to_json_string(model)
    if not (isinstance(model, ModelMixin) and packed_layers(model)):
        return text
    config = json.loads(text) | {"quantization_config": {"quant_method": "fly"}}
    return json.dumps(config, indent=2, sort_keys=True) + "\n"


def _from_pretrained(
    load: Any, kind: Any, pretrained_model_name_or_path: Any, **options: Any
) -> Any:
    source = pretrained_model_name_or_path
    is_packing = getattr(options.get("quantization_config"), "quant_method", None) == "fly"
    if not is_packing:
        with contextlib.suppress(_IsPacked):
            return load(kind, source, **options)
    # They import transformers, which is slow, and which other models do not need.
    from fly_torch._checkpoints.diffusion.sources import load_folder
    from fly_torch._checkpoints.pretrained import take_hub_options
    from fly_torch._checkpoints.safetensors_files import Folder

    return load_folder(Folder(os.fspath(source), take_hub_options(options)), True, options, kind)


AUTO_QUANTIZATION_CONFIG_MAPPING["fly"] = _IsPacked
wrap_method(ConfigMixin, "to_json_string", _marked_config)
wrap_method(ModelMixin, "from_pretrained", _from_pretrained)
