"""The calls of ops and compiled graphs that some work makes, to repeat without its Python."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tag, Tensor, overrides
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_UNSEEN_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_PLAIN = (bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(frozen=True, slots=True)
class _Made:
    """Stands for a tensor that an earlier call gave."""

    call: int
    position: int


@dataclass(slots=True)
class _Call:
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    # The calls whose results no later one reads.
    frees: list[int] = field(default_factory=list)


def _results_in(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([_mapped(change, it) for it in value])
    if isinstance(value, dict):
        return {name: _mapped(change, each) for name, each in value.items()}
    return change(value)


def _filled(value: Any, made: list[Any]) -> Any:
    kind = type(value)
    if kind is _Made:
        return made[value.call][value.position]
    if kind is list or kind is tuple:
        return kind([_filled(each, made) for each in value])
    return {name: _filled(each, made) for name, each in value.items()} if kind is dict else value


def _same(left: Any, right: Any) -> bool:
    if left is right or type(left) is not type(right):
        return left is right
    if type(left) is Tensor:
        alike = (left.dtype, left.device) == (right.dtype, right.device)
        return alike and (left.is_set_to(right) or (left.ndim == 0 and left.equal(right)))
    return isinstance(left, (*_PLAIN, _Made)) and left == right


class Tape:
    """Tensors that the work did not make are held, and read anew each time. Numbers are fixed."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.result: Any = None
        # Why playing it would not do what the work does.
        self.obstacle: str | None = None

    def __call__(self) -> Any:
        made: list[Any] = []
        # The casts are among the calls.
        with torch._C._DisableAutocast():
            for call in self.calls:
                result = call.function(*_filled(call.args, made), **_filled(call.kwargs, made))
                made.append(_results_in(result))
                for each in call.frees:
                    made[each] = None
        return _filled(self.result, made)

    def functions(self) -> tuple[Callable[..., Any], ...]:
        return tuple(each.function for each in self.calls)

    def repeats(self, other: "Tape") -> bool:
        own, others = (
            tree_leaves([it.result, *((each.args, each.kwargs) for each in it.calls)])
            for it in (self, other)
        )
        alike = self.functions() == other.functions() and len(own) == len(others)
        return alike and all(map(_same, own, others))


def _needs_host(op: Any, args: Any, result: Any) -> bool:
    if op is aten.index.Tensor or op.overloadpacket in (aten.index_put, aten.index_put_):
        if any(it is not None and it.dtype in (torch.bool, torch.uint8) for it in args[1]):
            return True
    elif {Tag.data_dependent_output, Tag.dynamic_output_shape} & set(op.tags):
        return True
    if op in (aten._to_copy.default, aten.copy_.default):
        return bool((args[1] if op is aten.copy_.default else args[0]).device != result.device)
    return False


class _Ops(_python_dispatch.TorchDispatchMode):
    def __init__(self, see: Callable[..., None]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._see(func, args, kwargs or {}, result)
        return result

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        # `with self` would set flags that all threads share.
        _python_dispatch._push_mode(self)
        try:
            yield
        finally:
            _python_dispatch._pop_mode()


class _Reads(overrides.TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _UNSEEN_READS:
            self._tape.obstacle = f"it reads a tensor on the host, by {func.__name__}"
        return func(*args, **(kwargs or {}))


class Recorder:
    """With `looks_inside`, even a compiled graph must not wait for the device."""

    def __init__(self, looks_inside: bool) -> None:
        self._tape = Tape()
        self._looks_inside = looks_inside
        # A tensor is held so that no other takes its id.
        self._made: dict[int, tuple[_Made, Tensor]] = {}
        self._last_reader: dict[int, int] = {}

    def record(self, work: Callable[[], Any]) -> tuple[Tape, Any]:
        """Does the work, and gives its result too."""
        tape = self._tape
        with _Reads(tape), _Ops(self._see_op).on():
            result = work()
        tape.result = _mapped(self._stand_in, result)
        for call, reader in self._last_reader.items():
            if reader < len(tape.calls):
                tape.calls[reader].frees.append(call)
        return tape, result

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with overrides._pop_mode_temporarily(), _python_dispatch._pop_mode_temporarily():
            yield

    def run_graph(self, graph: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """While it is paused."""
        with _Ops(self._check).on() if self._looks_inside else contextlib.nullcontext():
            result = graph(*args)
        self._add(graph, args, {}, result)
        return result

    def _check(self, op: Any, args: Any, _kwargs: Any, result: Any) -> None:
        if _needs_host(op, args, result):
            self._tape.obstacle = f"it needs a tensor's values on the host, for {op}"

    def _see_op(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._check(op, args, kwargs, result)
        if "empty" in op.__name__ and result.numel():
            self._tape.obstacle = f"what fills its {op} may be no op of torch's"
        if op is aten.lift_fresh.default:
            # A literal, which the work may go on to change.
            op, args = aten.clone.default, (result.clone(),)
        self._add(op, args, kwargs, result)

    def _stand_in(self, value: Any) -> Any:
        if id(value) not in self._made:
            return value
        made, _ = self._made[id(value)]
        self._last_reader[made.call] = len(self._tape.calls)
        return made

    def _add(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        at = len(self._tape.calls)
        self._tape.calls.append(_Call(function, *_mapped(self._stand_in, (args, kwargs))))
        self._last_reader[at] = at
        for position, each in enumerate(_results_in(result)):
            if isinstance(each, Tensor):
                self._made[id(each)] = _Made(at, position), each
