"""A module that takes another's place, with its attributes and hooks. The old one stays usable."""

import copy
import functools
import types
from typing import Any

from torch import nn
from torch.nn.modules.module import _WrappedHook
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

# The hooks by which torch computes a weight before each call.
WEIGHT_MAKERS = (BasePruningMethod, SpectralNorm, WeightNorm)
_FIELDS = list(vars(nn.Module()))
_HOOKS = [name for name in _FIELDS if "_hooks" in name]


def _rebound(value: Any, old: nn.Module, new: nn.Module) -> Any:
    if isinstance(value, types.MethodType) and value.__self__ is old:
        is_inherited = getattr(type(old), value.__name__, None) is value.__func__
        return types.MethodType(
            getattr(type(new), value.__name__, value.__func__) if is_inherited else value.__func__,
            new,
        )
    if isinstance(value, functools.partial) and any(each is old for each in value.args):
        args = (new if each is old else each for each in value.args)
        return functools.partial(value.func, *args, **value.keywords)
    if isinstance(value, _WrappedHook) and value.with_module:
        return _WrappedHook(value.hook, new)
    return value


def heir_of(old: nn.Module, new: nn.Module) -> Any:
    """`new` has no attributes yet."""
    fields = {name: _rebound(value, old, new) for name, value in vars(old).items()}
    fields |= {name: copy.copy(fields[name]) for name in _FIELDS if name in fields}
    fields.pop("_compiled_call_impl", None)
    for name in _HOOKS:
        fields[name].update({key: _rebound(it, old, new) for key, it in fields[name].items()})
    # A hook's handle removes it from the very table that it was put in.
    if any(fields[name] for name in _HOOKS):
        fields |= {name: vars(old)[name] for name in _HOOKS if fields[name] == vars(old)[name]}
    vars(new).update(fields)
    return new


def can_follow(module: nn.Module) -> bool:
    """Whether a `forward` that was put on this one object will run on its heir."""
    forward = vars(module).get("forward")
    return forward is None or _rebound(forward, module, nn.Module()) is not forward


def settled(module: nn.Module) -> nn.Module:
    """With the present value of whatever torch computes for it, as a parameter."""
    hooks = module._forward_pre_hooks
    makers = {key: hook for key, hook in hooks.items() if isinstance(hook, WEIGHT_MAKERS)}
    if not makers and not parametrize.is_parametrized(module):
        return module
    twin: nn.Module = heir_of(
        module, object.__new__(parametrize.type_before_parametrizations(module))
    )
    for name in _HOOKS:
        # Those of the state dict are about the tensors that go.
        vars(twin)[name] = type(hooks)({} if "state_dict" in name else vars(twin)[name])
    for name in twin._modules.pop("parametrizations", None) or ():  # type: ignore[union-attr]
        twin._parameters[name] = nn.Parameter(getattr(module, name).detach())
    for key, maker in makers.items():
        maker.remove(twin)
        del twin._forward_pre_hooks[key]
    return twin
