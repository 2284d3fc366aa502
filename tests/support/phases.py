"""The launches that a product takes."""

import re

from fly_torch import _C
from fly_torch._frontend.trace import trace

from support.targets import chip_of, place, runner_for


def phases_in(call, chip):
    kernels = _C.sources_of(call.description, chip, call.example()).kernels
    return [[*re.findall(r"phase (\w+)", each.text), "whole"][0] for each in kernels]


def run_in(phases, function, *args, target, **options):
    """The function's result, from just these launches of ours. A tuple stands for alternatives."""
    seen = []

    def run_kernel(call):
        seen.extend(phases_in(call, chip_of(target)))
        return runner_for(target)(call)

    result, fallbacks = trace(function, place(args, target), run_kernel, **options)
    assert not fallbacks and seen in (phases if isinstance(phases, tuple) else [phases]), seen
    return result
