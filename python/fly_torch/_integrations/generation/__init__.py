"""A fast `generate` that is still transformers' own: its loop, its prefill and its cache. Only the
calls of `forward` for one new token are ours."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers import Cache
from transformers.generation import utils as loops

from fly_torch._integrations.generation.caches import can_take_back, may_fill_up
from fly_torch._integrations.generation.steps import Generation, Shared
from fly_torch._integrations.wrapping import wrap_method

_generation: ContextVar[Generation | None] = ContextVar("generation", default=None)


def _generate(shared: Shared, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    shared.prepare()
    token = _generation.set(Generation(shared))
    try:
        return original(*args, **kwargs)
    finally:
        _generation.reset(token)


def current(shared: Shared) -> Generation | None:
    generation = None if torch.compiler.is_compiling() else _generation.get()
    return generation if generation and generation.shared is shared else None


def _forward(shared: Shared, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    generation = None if args else current(shared)
    return generation.forward(original, kwargs) if generation else original(*args, **kwargs)


def _block(shared: Shared, original: Any, *args: Any, **kwargs: Any) -> Any:
    generation = current(shared)
    return generation.block(original, args, kwargs) if generation else original(*args, **kwargs)


def _counts_as_compiled(
    shared: Shared, original: Callable[..., bool], inputs: dict[str, Any], config: Any
) -> bool:
    """For a compiled model transformers looks for the end one token late, so that a GPU never waits
    for Python. It takes that token back out of the user's cache, which a window could not do.
    Nor could a cache take that token if the end has just filled it."""
    if original(inputs, config):
        return True
    generation = current(shared)
    caches = [each for each in inputs.values() if isinstance(each, Cache)]
    if generation is None or config.disable_compile or config.return_dict_in_generate:
        return False
    kept = [each for each in caches if getattr(each, "_is_user_defined", False)]
    # `max_length` leaves out a prompt of embeddings, and counts the last token, which is not run.
    embeddings = inputs.get("inputs_embeds")
    tokens = config.max_length - 1 + (0 if embeddings is None else embeddings.shape[1])
    generation.runs_ahead = all(can_take_back(it) and not may_fill_up(it, tokens) for it in kept)
    return generation.runs_ahead


def _looks_late(
    original: Callable[..., bool], device: torch.device, *args: Any, **kwargs: Any
) -> bool:
    """Older releases of transformers look late only on Apple's GPUs, compiled or not."""
    generation = _generation.get()
    is_ours = generation is not None and generation.runs_ahead and device.type == "cuda"
    return original(torch.device("mps") if is_ours else device, *args, **kwargs)


_check: Any = getattr(loops, "DeferredStopCheck", None)
if _check and "is_compiled" not in inspect.signature(_check.is_supported).parameters:
    wrap_method(_check, "is_supported", _looks_late)


def _compiled_call(shared: Shared, original: Callable[..., Any], *args: Any) -> Any:
    generation = current(shared)
    return shared.model.__call__ if generation and generation.runs_ahead else original(*args)


def _route(module: nn.Module, name: str, through: Callable[..., Any], shared: Shared) -> None:
    # Unlike a closure, this is copied and pickled with its module.
    original = getattr(module, name)
    routed: Any = functools.partial(through, shared, original)
    # transformers reads the signature.
    routed.__wrapped__ = original
    setattr(module, name, routed)


def speed_up_generate(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    if "_fly_generation" in vars(model):
        return
    shared = vars(model)["_fly_generation"] = Shared(model, blocks)
    _route(model, "generate", _generate, shared)
    _route(model, "forward", _forward, shared)
    if hasattr(model, "get_compiled_call"):
        _route(model, "_valid_auto_compile_criteria", _counts_as_compiled, shared)
        _route(model, "get_compiled_call", _compiled_call, shared)
    for block in blocks:
        if "forward" in vars(block):
            shared.say(f"another library has replaced the forward of a {type(block).__name__}")
        else:
            _route(block, "forward", _block, shared)
            shared.routed.add(block)
