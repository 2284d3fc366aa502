"""Times the schedules of the products that this process has run, and keeps the winners."""

import functools
from dataclasses import dataclass, replace

import torch

from fly_torch import _C
from fly_torch._frontend import tuning
from fly_torch._frontend.calls import Call
from fly_torch._frontend.chips import target_of
from fly_torch._tools import timing

# A smaller gain is noise.
_LEAST_GAIN = 1.02
# A product of tiny weights would need thousands of copies to outgrow the cache.
_LEAST_BYTES = 1 << 20


@dataclass(frozen=True)
class Outcome:
    """In microseconds."""

    default: float
    kept: float


def products_run(device: torch.device) -> list[_C.FirstCall]:
    calls = _C.products_built(target_of(device))
    return list({tuple(each.kernels): each for each in calls}.values())


def _zeros(first: _C.FirstCall, device: torch.device) -> list[torch.Tensor]:
    host = torch.device("cpu")
    return [
        tuning.zeros(
            it.sizes, it.strides, getattr(torch, it.dtype), host if it.is_host_scalar else device
        )
        for it in first.inputs
    ]


def _time(call: Call, copies: list[list[torch.Tensor]]) -> float:
    packed = (replace(call, tensors=tensors).pack() for tensors in copies)
    return timing.device_time(
        [functools.partial(op, *args) for op, args in packed], call.device.type
    )


def tune(first: _C.FirstCall, device: torch.device) -> Outcome:
    tensors = _zeros(first, device)
    size = max(sum(each.untyped_storage().nbytes() for each in tensors), _LEAST_BYTES)
    copies = timing.rotation(lambda: _zeros(first, device), size, str(device))
    calls = tuning.candidates(Call(first.description, tensors, first.numbers))
    times = [_time(call, copies) for call in calls]
    best = times.index(min(times))
    # The least of many times is too low, so the winner has to win again.
    default, kept = _time(calls[0], copies), _time(calls[best], copies)
    if kept * _LEAST_GAIN > default:
        best, kept = 0, default
    for kernel in first.kernels:
        _C.keep_variant(kernel, target_of(device), best)
    return Outcome(default, kept)
