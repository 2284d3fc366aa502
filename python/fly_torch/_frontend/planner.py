"""Writes the program of a call of a direct op (csrc/Interpreter.h), or of one body."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fly_torch import _C
from fly_torch._frontend import plain
from fly_torch._frontend.calls import Call, RunKernel
from fly_torch._frontend.chips import has_unknown_chip
from fly_torch._frontend.direct_ops import DIRECT_OPS, Body
from fly_torch._frontend.fakes import forgetful_mode
from fly_torch._frontend.programs import run_body, run_definition

# Each row of the result comes from one of the first tensor, whose rows have so many dimensions.
_ROW_RANKS = {"linear": 1, "_embedding": 0}


class _Operand(NamedTuple):
    slot: int
    is_whole: bool
    sizes: Sequence[int]
    strides: Sequence[int]
    offset: int


class _Step(NamedTuple):
    description: str
    inputs: list[_Operand]
    numbers: Sequence[int]


class _Recorder:
    def __init__(self) -> None:
        self.slots: list[Tensor] = []
        self.steps: list[_Step] = []

    def argument(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self.argument(each) for each in given]
        if not isinstance(given, _C.TensorArgument):
            return given
        layout = given.sizes, given.strides
        self.slots.append(torch.empty_strided(*layout, dtype=given.dtype, device=given.device))
        return self.slots[-1]

    def operand(self, tensor: Tensor) -> _Operand:
        storages = [each.untyped_storage()._cdata for each in self.slots]
        slot = storages.index(tensor.untyped_storage()._cdata)
        base = self.slots[slot]
        assert base.dtype == tensor.dtype, "a kernel makes every bit-cast"
        layout = (tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        return _Operand(slot, layout == (base.shape, base.stride(), 0), *layout)

    def run_kernel(self, call: Call) -> list[Tensor]:
        inputs = [self.operand(tensor) for tensor in call.tensors]
        self.steps.append(_Step(call.description, inputs, call.numbers))
        outputs = call.allocate_outputs()
        self.slots += outputs
        return outputs


def _record(op: str, arguments: list[Any]) -> tuple[list[_Step], list[_Operand]]:
    recorder = _Recorder()
    with forgetful_mode():
        results = run_definition(DIRECT_OPS[op], recorder.run_kernel, *recorder.argument(arguments))
    return recorder.steps, [recorder.operand(result) for result in tree_leaves(results)]


def record_body(body: Body, tensors: Sequence[Tensor]) -> Any:
    """The steps of a body, as JSON for `replay`."""
    recorder, device = _Recorder(), tensors[0].device
    with forgetful_mode():
        recorder.slots += [torch.empty(it.shape, dtype=it.dtype, device=device) for it in tensors]
        results = run_body(body, list(recorder.slots), device, recorder.run_kernel)
    return recorder.steps, [recorder.operand(result) for result in results]


def replay(program: Any, tensors: Sequence[Tensor], run_kernel: RunKernel) -> list[Tensor]:
    """On contiguous tensors like those that it was recorded with."""
    (steps, outputs), slots = program, list(tensors)

    def view(slot: int, _is_whole: bool, sizes: Any, strides: Any, offset: int) -> Tensor:
        return slots[slot].as_strided(sizes, strides, slots[slot].storage_offset() + offset)

    for description, inputs, numbers in steps:
        slots += run_kernel(Call(description, [view(*each) for each in inputs], numbers))
    # A view would keep its base, which counts as a second holder of the memory.
    return [view(*each).data for each in outputs]


def _row_major(sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def _frozen(given: Any) -> Any:
    if isinstance(given, _C.TensorArgument):
        return given.dtype, given.device, *_frozen([given.sizes, given.strides])
    return tuple(map(_frozen, given)) if isinstance(given, list) else given


@functools.lru_cache(1024)
def _earlier_plans(*_key: Any) -> list[tuple[_Step, _Operand]]:
    return []


def _for_any_rows(op: str, arguments: list[Any]) -> tuple[list[_Step], list[_Operand]]:
    """Tracing takes milliseconds. A call that is one kernel needs it for one number of rows."""
    first, *others = arguments
    split = len(first.sizes) - _ROW_RANKS[op]
    leading, row = first.sizes[:split], first.sizes[split:]
    rows = math.prod(leading)
    layout = zip(first.sizes, first.strides, _row_major(first.sizes), strict=True)
    if rows < 2 or any(size != 1 and stride != dense for size, stride, dense in layout):
        return _record(op, arguments)
    earlier = _earlier_plans(op, first.dtype, first.device, *_frozen([row, others]))
    if not earlier:
        steps, outputs = _record(op, arguments)
        if len(steps) == 1 and list(steps[0].numbers) == [rows] and all(outputs[0].sizes):
            earlier.append((steps[0], outputs[0]))
        return steps, outputs
    step, output = earlier[0]
    inputs = [it if it.slot else it._replace(sizes=[rows, *row]) for it in step.inputs]
    sizes = [*leading, output.sizes[-1]]
    result = _Operand(output.slot, False, sizes, _row_major(sizes), 0)
    return [_Step(step.description, inputs, [rows])], [result]


def plan(op: str, arguments: list[Any]) -> _C.Program:
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, _C.TensorArgument)]
    if any(has_unknown_chip(torch.device(each.device)) for each in tensors):
        plain.define(op)
        return _C.Program(True, [], [], "")
    steps, outputs = (_for_any_rows if op in _ROW_RANKS else _record)(op, arguments)

    def bound(operands: list[_Operand]) -> list[_C.Operand]:
        return [_C.Operand(*each) for each in operands]

    launches = [_C.Step(it.description, bound(it.inputs), it.numbers) for it in steps]
    return _C.Program(False, launches, bound(outputs), DIRECT_OPS[op].fault)
