"""Runs a direct op's definition: on real tensors, or to write its program (csrc/Interpreter.h)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Interpreter
from torch.utils._pytree import tree_leaves

from fly_torch import _C
from fly_torch._frontend.bodies import Body
from fly_torch._frontend.calls import Call, RunKernel, is_kernel_call, returns_list
from fly_torch._ops import definitions
from fly_torch._ops.checks import CHECKS


def _on_device(call: Call, device: torch.device) -> Call:
    """The call was traced on the CPU."""
    if device.type == "cpu":
        return call
    nodes = list(call.region["nodes"])
    for position, tensor in zip(call.region["inputs"], call.tensors, strict=True):
        if tensor.device.type == "cpu":
            nodes[position] = nodes[position] | {"op": "host_scalar"}
    region = call.region | {"device": device.type, "device_index": device.index, "nodes": nodes}
    return Call.of_region(region, call.tensors, call.numbers)


class _Kernels(Interpreter):
    def __init__(self, body: Body, tensors: Sequence[Tensor], run_kernel: RunKernel) -> None:
        super().__init__(body.graph(tensors))
        self.extra_traceback = False
        self._run_kernel = run_kernel

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not is_kernel_call(target):
            return target(*args, **kwargs)
        outputs = self._run_kernel(Call.unpack(*args))
        return outputs if returns_list(target) else outputs[0]


def run_definition(op: str, run_kernel: RunKernel, *args: Any, **kwargs: Any) -> Any:
    """Gives what the op would, with a say in how each kernel runs."""
    expected = CHECKS[op](*args, **kwargs)
    device = tree_leaves(expected)[0].device

    def run(body: Body, tensors: Sequence[Tensor]) -> Any:
        kernels = _Kernels(body, tensors, lambda call: run_kernel(_on_device(call, device)))
        return kernels.run(*tensors)

    results = definitions.compute(op, run, tree_leaves(expected), *args, **kwargs)
    return results if isinstance(expected, list) else results[0]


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
    recorder = _Recorder()
    with FakeTensorMode():
        results = run_definition(op, recorder.run_kernel, *recorder.argument(arguments))
    outputs = [recorder.operand(result) for result in tree_leaves(results)]
    fault = definitions.FAULTS.get(op, "a stored index is out of range")
    return _C.Program(recorder.steps, outputs, f"fly::{op}: {fault}")
