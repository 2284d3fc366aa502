"""Writes the program of a call of a direct op (csrc/Interpreter.h)."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fly_torch import _C
from fly_torch._frontend import plain
from fly_torch._frontend.calls import Call
from fly_torch._frontend.chips import has_unknown_chip
from fly_torch._frontend.direct_ops import DIRECT_OPS
from fly_torch._frontend.fakes import forgetful_mode
from fly_torch._frontend.programs import run_definition


class _Recorder:
    def __init__(self) -> None:
        self.slots: list[Tensor] = []
        self.steps: list[_C.Step] = []

    def argument(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self.argument(each) for each in given]
        if not isinstance(given, _C.TensorArgument):
            return given
        layout = given.sizes, given.strides
        self.slots.append(torch.empty_strided(*layout, dtype=given.dtype, device=given.device))
        return self.slots[-1]

    def operand(self, tensor: Tensor) -> _C.Operand:
        storages = [each.untyped_storage()._cdata for each in self.slots]
        slot = storages.index(tensor.untyped_storage()._cdata)
        base = self.slots[slot]
        assert base.dtype == tensor.dtype, "a kernel makes every bit-cast"
        layout = (tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        return _C.Operand(slot, layout == (base.shape, base.stride(), 0), *layout)

    def run_kernel(self, call: Call) -> list[Tensor]:
        inputs = [self.operand(tensor) for tensor in call.tensors]
        self.steps.append(_C.Step(call.description, inputs, call.numbers))
        outputs = call.allocate_outputs()
        self.slots += outputs
        return outputs


def plan(op: str, arguments: list[Any]) -> _C.Program:
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, _C.TensorArgument)]
    if any(has_unknown_chip(torch.device(each.device)) for each in tensors):
        plain.define(op)
        return _C.Program(True, [], [], "")
    recorder = _Recorder()
    with forgetful_mode():
        results = run_definition(DIRECT_OPS[op], recorder.run_kernel, *recorder.argument(arguments))
    outputs = [recorder.operand(result) for result in tree_leaves(results)]
    return _C.Program(False, recorder.steps, outputs, DIRECT_OPS[op].fault)
