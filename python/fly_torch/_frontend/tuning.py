"""`mode="max-autotune"`: times a GPU product's most promising schedules, and keeps the winner."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch.fx import Node

from fly_torch import _C, _native
from fly_torch._frontend.calls import Call
from fly_torch._frontend.chips import target_of
from fly_torch._frontend.isolation import isolated
from fly_torch._frontend.records import recorded
from fly_torch._frontend.sizes import example_of
from fly_torch._frontend.translate.expr import value_of

_VARIANTS = 16


def zeros(
    sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Zero is a valid index, which random bits would not be."""
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    storage = torch.zeros(span * dtype.itemsize, dtype=torch.uint8, device=device)
    return storage.view(dtype).as_strided(sizes, strides)


def _zeros_like(node: Node) -> torch.Tensor:
    value = value_of(node)
    sizes, strides = ([example_of(each) for each in part] for part in (value.shape, value.stride()))
    return zeros(sizes, strides, value.dtype, value.device)


def _example_sizes(call: Call) -> list[int]:
    return [example_of(value_of(each)) for each in call.numbers[: call.symbol_count]]


def with_variant(call: Call, variant: int) -> Call:
    """For the sizes that were traced. Other batches keep their default schedules."""
    description = _C.with_variant(call.description, _example_sizes(call), variant)
    return Call(description, call.tensors, call.numbers)


def candidates(call: Call) -> list[Call]:
    """A call on real tensors with each promising schedule, compiled. The first is the default."""
    sizes = call.numbers[: call.symbol_count]
    calls = [
        replace(call, description=_C.with_variant(call.description, sizes, variant))
        for variant in range(_VARIANTS)
    ]
    chip, examples = target_of(call.device), [call.example()]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: _C.build_executable(each.description, chip, examples), calls))
    return calls


def _fastest(call: Call) -> int:
    tensors = [_zeros_like(node) for node in call.tensors]
    numbers = _example_sizes(call) + [0] * (len(call.numbers) - call.symbol_count)
    packed = [each.pack() for each in candidates(Call(call.description, tensors, numbers))]
    times = [benchmarker.benchmark_gpu(functools.partial(op, *args)) for op, args in packed]
    _native.log(f"milliseconds of each schedule: {times}")
    return times.index(min(times))


def scheduled(call: Call, searches: bool) -> Call:
    """Takes and gives a call whose arguments are nodes."""
    if not searches or not call.interface.has_product or call.device.type == "cpu":
        return call

    def search() -> int:
        with isolated(), torch.cuda.device(call.device):
            return _fastest(call)

    facts = torch.cuda.get_device_name(call.device), call.digest, _example_sizes(call)
    return with_variant(call, recorded("schedule", facts, search))
