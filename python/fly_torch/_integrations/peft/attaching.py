"""PEFT wraps a packed layer in the same adapter as a dense one."""

import warnings
from typing import Any

from peft import PeftModel
from peft.tuners import tuners_utils
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from fly_torch._integrations.disguises import (
    blank_weight,
    disguised,
    holds_experts,
    packed_layers,
    reveal,
)
from fly_torch._integrations.peft.refusals import check_module, check_tying, refuse_trainable_tokens
from fly_torch._integrations.wrapping import wrap_method
from fly_torch._nn.packed import Packed


def _leave_out_experts(config: Any, model: Any) -> None:
    """For some models, PEFT would count the experts among the linear layers."""
    targets = getattr(config, "target_modules", None)
    if isinstance(targets, str) and targets.lower() == "all-linear":
        warnings.warn('"all-linear" leaves out the experts, which are packed', stacklevel=2)
        tuners_utils._maybe_include_all_linear_layers(config, model)


def _inject(
    inject: Any, tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    if not (layers := packed_layers(model)):
        return inject(tuner, model, adapter_name, *args, **kwargs)
    config, matches = tuner.peft_config[adapter_name], tuner._check_target_module_exists
    check_tying(config, model)

    # PEFT asks this of every module, once the config is final and before it changes the model.
    def checked_match(config: Any, name: str) -> Any:
        match = matches(config, name)
        check_module(config, name, model.get_submodule(name), bool(match))
        return match

    tuner._check_target_module_exists = checked_match
    try:
        # DoRA starts from the norms of the weight's rows.
        with disguised(model, with_values=getattr(config, "use_dora", False)):
            if any(map(holds_experts, layers.values())):
                _leave_out_experts(config, model)
            return inject(tuner, model, adapter_name, *args, **kwargs)
    finally:
        del tuner._check_target_module_exists


def _construct(construct: Any, tuner: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Some methods first survey the linear layers. They would report none, or miss the packed."""
    if type(tuner)._pre_injection_hook is tuners_utils.BaseTuner._pre_injection_hook:
        construct(tuner, model, *args, **kwargs)
        return
    with disguised(model, with_values=True):
        construct(tuner, model, *args, **kwargs)


def _copy_as_dense(update: Any, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """A copy in `modules_to_save` is trained whole."""
    layers = packed_layers(wrapper.original_module)
    if any(map(holds_experts, layers.values())):
        raise ValueError("modules_to_save names packed experts, which cannot be trained whole")
    reveal(wrapper.original_module)
    update(wrapper, adapter_name, *args, **kwargs)
    if layers:
        copy = wrapper.modules_to_save[adapter_name]
        for layer in packed_layers(copy).values():
            layer.unpack_()
        copy.requires_grad_(adapter_name in wrapper.active_adapters)


def _set_up_prompt(set_up: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT takes the first parameter with a row for each token to be the embedding's."""
    embedding = model.base_model.get_input_embeddings() if packed_layers(model) else None
    if not isinstance(embedding, Packed):
        set_up(model, *args, **kwargs)
        return
    embedding._parameters["weight"] = nn.Parameter(blank_weight(embedding))
    try:
        set_up(model, *args, **kwargs)
    finally:
        del embedding._parameters["weight"]


def install() -> None:
    wrap_method(tuners_utils.BaseTuner, "__init__", _construct)
    wrap_method(tuners_utils.BaseTuner, "inject_adapter", _inject)
    wrap_method(PeftModel, "_setup_prompt_encoder", _set_up_prompt)
    wrap_method(ModulesToSaveWrapper, "update", _copy_as_dense)
    wrap_method(TrainableTokensLayer, "__init__", refuse_trainable_tokens)
