"""The transformers model that a config describes, with no data."""

import copy
from typing import Any

import torch
import transformers


def model_class(config: Any) -> Any:
    for name in config.architectures or []:
        kind = getattr(transformers, str(name), None)
        if isinstance(config, getattr(kind, "config_class", None) or ()):
            return kind
    for mapping in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"):
        kinds = getattr(transformers, f"MODEL_FOR_{mapping}_MAPPING")
        if type(config) in kinds and isinstance(config, kinds[type(config)].config_class):
            return kinds[type(config)]
    raise ValueError(f"transformers has no model for {config.architectures or config.model_type}")


def skeleton_of(config: Any) -> Any:
    kind = model_class(config)
    contexts = kind.get_init_context(torch.float32, True, False, False, config)
    try:
        with transformers.utils.ContextManagers(contexts):
            return kind(copy.deepcopy(config))
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError) as error:
        raise ValueError(f"the config describes no {kind.__name__}: {error!r}") from error
