"""Runs a direct op's definition: on real tensors, or to write its program (csrc/Program.h)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Interpreter
from torch.utils._pytree import tree_leaves

from fly_torch._frontend.bodies import Body
from fly_torch._frontend.calls import Call, RunKernel, is_kernel_call, returns_list
from fly_torch._ops import definitions
from fly_torch._ops.checks import CHECKS
from fly_torch._ops.thread import on_own_thread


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
        self.steps: list[dict[str, Any]] = []

    def argument(self, text: dict[str, Any]) -> Tensor | torch.dtype:
        dtype: torch.dtype = getattr(torch, text["dtype"])
        if "sizes" not in text:
            return dtype
        layout = text["sizes"], text["strides"]
        self.slots.append(torch.empty_strided(*layout, dtype=dtype, device=text["device"]))
        return self.slots[-1]

    def operand(self, tensor: Tensor) -> dict[str, Any]:
        storages = [each.untyped_storage()._cdata for each in self.slots]
        slot = storages.index(tensor.untyped_storage()._cdata)
        base = self.slots[slot]
        assert base.dtype == tensor.dtype, "a kernel makes every bit-cast"
        layout = (tensor.shape, tensor.stride(), tensor.storage_offset())
        whole = layout == (base.shape, base.stride(), 0)
        return dict(
            zip(("sizes", "strides", "offset"), layout, strict=True), slot=slot, whole=whole
        )

    def run_kernel(self, call: Call) -> list[Tensor]:
        inputs = [self.operand(tensor) for tensor in call.tensors]
        self.steps.append(
            {"description": call.description, "inputs": inputs, "numbers": call.numbers}
        )
        outputs = call.allocate_outputs()
        self.slots += outputs
        return outputs


def _write_program(op: str, described: list[Any]) -> dict[str, Any]:
    recorder = _Recorder()
    with FakeTensorMode():
        args = [_parse(each, recorder.argument) for each in described]
        results = run_definition(op, recorder.run_kernel, *args)
    return {
        "steps": recorder.steps,
        "outputs": [recorder.operand(result) for result in tree_leaves(results)],
        "fault": f"fly::{op}: {definitions.FAULTS.get(op, 'a stored index is out of range')}",
    }


def _parse(text: Any, make: Callable[[dict[str, Any]], Any]) -> Any:
    if isinstance(text, list):
        return [_parse(each, make) for each in text]
    return make(text) if isinstance(text, dict) else text


def plan(call: dict[str, Any]) -> dict[str, Any]:
    return on_own_thread(lambda: _write_program(call["op"], call["args"]))
