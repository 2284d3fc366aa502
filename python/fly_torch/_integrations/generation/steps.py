"""The calls of a model's `forward` in one `generate`."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from fly_torch._frontend.blocks import BlockCompiler, UntraceableError, let_vary
from fly_torch._integrations.generation import caches, prompts, replay
from fly_torch._integrations.generation.tapes import Recorder
from fly_torch._integrations.packed_cache import PackedCache
from fly_torch._nn.repacking import keep_repacked

Inputs = dict[str, Any]


class Shared:
    """What lasts from one generation of a model to the next."""

    def __init__(self, model: Any, blocks: Sequence[nn.Module]) -> None:
        self.model, self._blocks = model, blocks
        self._prepared_for: Any = None
        self.compiler = BlockCompiler()
        self.untraceable: set[type] = set()
        self.routed: set[nn.Module] = set()
        self.experience = replay.Experience()
        self._said: set[str] = set()

    def prepare(self) -> None:
        keep_repacked(self.model)
        if self._prepared_for != (place := (self.model.device, self.model.dtype)):
            prompts.compile_for_prompts(self._blocks, self.model.dtype)
            self._prepared_for = place

    def say(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            name = type(self.model).__name__
            warnings.warn(f"{name} does not generate at full speed: {reason}", stacklevel=2)


def _obstacle_in(model: Any, inputs: Inputs, cache: Any) -> str | None:
    if cache is None:
        return "it is called with no cache"
    if type(cache) not in (DynamicCache, PackedCache):
        return f"its cache is {type(cache).__name__}, not DynamicCache or PackedCache"
    if not model._can_compile_fullgraph:
        return "transformers does not promise that it works with a cache of fixed size"
    if model.config._attn_implementation not in ("sdpa", "eager"):
        return f"its attention is {model.config._attn_implementation!r}, not 'sdpa' or 'eager'"
    if model.training:
        return "it is in training mode"
    for name, value in inputs.items():
        if name.startswith("output_") and value:
            return f"{name} is on"
        if value is not cache and not isinstance(value, Tensor | int | float | str | None):
            return f"its input {name} is a {type(value).__name__}"
    mask = inputs.get("attention_mask")
    if mask is not None and mask.shape[1:] != (cache.get_seq_length() + 1,):
        return "its attention_mask is not one value for each token"
    return None


def _signature(inputs: Inputs) -> Inputs:
    return {
        name: (value.shape[: 1 if name == "attention_mask" else None], value.dtype)
        if isinstance(value, Tensor)
        else value
        for name, value in inputs.items()
    }


class _Step:
    """Copies of a call's inputs that stay where they are, and keep their sizes."""

    def __init__(self, shared: Shared, inputs: Inputs, cache: Any) -> None:
        self.signature = _signature(inputs)
        self.cache = caches.FixedCache(cache)
        self.batch = len(inputs["input_ids"])
        obstacle = replay.obstacle_in(shared.model, shared.routed)
        self.replayer = replay.Replayer(inputs["input_ids"].device, shared.experience, obstacle)
        self.inputs = {
            name: torch.empty_like(value) if isinstance(value, Tensor) else value
            for name, value in inputs.items()
        } | {name: self.cache.static for name, value in inputs.items() if value is cache}
        if (mask := inputs.get("attention_mask")) is not None:
            self.inputs["attention_mask"] = mask.new_zeros(len(mask), self.cache.capacity)

    def take(self, inputs: Inputs) -> None:
        for name, value in inputs.items():
            if name == "attention_mask" and value is not None:
                self.inputs[name][:, : value.shape[1]] = value
            elif isinstance(value, Tensor):
                self.inputs[name].copy_(value)


class Generation:
    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.runs_ahead = False
        self._is_prefilled = False
        # The layers of the cache that each block has been seen to write.
        self._written: dict[nn.Module, set[int]] = defaultdict(set)
        self._watched: Any = None
        self.step: _Step | None = None
        self._is_stepping = False
        self._recorder: Recorder | None = None
        self._masks: dict[Tensor, Tensor] = {}

    def forward(self, original: Callable[..., Any], inputs: Inputs) -> Any:
        cache = next((each for each in inputs.values() if isinstance(each, Cache)), None)
        tokens = inputs.get("input_ids")
        if not self._is_prefilled:
            self._is_prefilled, self._watched = True, cache
            try:
                return original(**inputs)
            finally:
                self._watched = None
        if cache is not None and (tokens is None or tokens.shape[1:] != (1,)):
            return original(**inputs)
        reason = _obstacle_in(self.shared.model, inputs, cache)
        if reason is None and not self._fits(inputs, cache):
            self.step = None
            reason = caches.obstacle_in(cache)
        if reason:
            self.shared.say(reason)
            return original(**inputs)
        # One kind of tensor, whichever mode the caller is in, or the blocks would compile for each.
        with torch.inference_mode(False), torch.no_grad():
            return self._take_step(original, inputs, cache)

    def _fits(self, inputs: Inputs, cache: Any) -> bool:
        step = self.step
        return (
            step is not None
            and step.signature == _signature(inputs)
            and cache.get_seq_length() < step.cache.capacity
        )

    def _take_step(self, original: Callable[..., Any], inputs: Inputs, cache: Any) -> Any:
        step = self.step = self.step or _Step(self.shared, inputs, cache)
        length = cache.get_seq_length()
        step.take(inputs)
        step.cache.take_from(cache, length)

        def work(recorder: Recorder | None) -> Any:
            self._is_stepping, self._recorder = True, recorder
            try:
                with BlockCompiler.settings():
                    outputs = original(**step.inputs)
                return type(outputs), dict(outputs)
            finally:
                self._is_stepping, self._recorder = False, None
                self._masks.clear()

        kind, outputs = step.replayer.run(work)
        if step.replayer.obstacle:
            self.shared.say(f"its step cannot be replayed, as {step.replayer.obstacle}")
        if failure := self.shared.experience.capture_failure:
            self.shared.say(f"its step cannot be captured as a graph: {failure}")
        step.cache.lend_to(cache, length + 1)
        return kind(**{k: cache if v is step.cache.static else v for k, v in outputs.items()})

    def block(self, original: Any, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        block = original.__self__
        if self._watched is not None:
            return self._watch(block, lambda: original(*args, **kwargs))
        if self._is_stepping and type(block) not in self.shared.untraceable:
            try:
                return self._run_compiled(block, *self._arguments_for(block, args, kwargs))
            except UntraceableError as error:
                self.shared.untraceable.add(type(block))
                self.shared.say(f"a {type(block).__name__} cannot be compiled: {error}")
        return original(*args, **kwargs)

    def _run_compiled(self, block: nn.Module, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        if self._recorder is None:
            return self.shared.compiler.run(block, args, kwargs)
        with self._recorder.paused():
            return self.shared.compiler.run(block, args, kwargs, self._recorder.run_graph)

    def _watch(self, block: nn.Module, work: Callable[[], Any]) -> Any:
        def states() -> list[Any]:
            layers = map(caches.holder_of, getattr(self._watched, "layers", ()))
            return [getattr(each, "keys", None) for each in layers]

        before = dict(enumerate(states()))
        result = work()
        self._written[block] |= {
            at for at, keys in enumerate(states()) if keys is not before.get(at)
        }
        return result

    def _arguments_for(self, block: nn.Module, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        step, written = self.step, self._written[block]
        assert step is not None
        if len(written) != 1:
            raise UntraceableError(f"it writes {len(written)} layers of the cache, not one")
        prepare = functools.partial(self._prepared, step, step.cache.slots[min(written)])
        return prepare(args), {name: prepare(value) for name, value in kwargs.items()}

    def _prepared(self, step: _Step, slot: Any, value: Any) -> Any:
        """A list or a dict stays the same object, as the block may add to it."""
        if type(value) is tuple:
            return tuple(self._prepared(step, slot, each) for each in value)
        if not isinstance(value, Tensor):
            return slot if value is step.cache.static else value
        if value.ndim == 4 and value.shape[1:] == (1, 1, step.cache.capacity):
            value = self._additive(value, slot.dtype)
            let_vary(value, 3)
        if value.shape[:1] == (step.batch,):
            let_vary(value, 0)
        return value

    def _additive(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        """Attention would convert a mask of truth values again in every layer."""
        if mask.dtype != torch.bool or self.shared.model.config._attn_implementation != "sdpa":
            return mask
        if mask not in self._masks:
            self._masks[mask] = mask.to(dtype).log()
        return self._masks[mask]
