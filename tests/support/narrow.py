"""Products of quantised activations: their definitions, and the instructions that ran them."""

import functools
import re

from fly_torch import _C
from fly_torch._frontend.trace import trace

from support.paths import ROOT
from support.targets import chip_of, place, runner_for

MODES = ["int8", "fp8", "mxfp8", "mxfp6", "mxfp4"]


@functools.cache
def _documented():
    page, names = (ROOT / "docs/activations.md").read_text(), {}
    exec(re.search(r"## The modes.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names["MODES"]


def exact_linear(x, weight, mode):
    """In float64, by the functions that the docs give."""
    return _documented()[mode](x.cpu().float()).double() @ weight.cpu().double().mT


def run_seeing_code(function, *args, target, edit=lambda mlir: mlir):
    """The result of our kernels alone, and the assembly of each launch."""
    listings, chip = [], chip_of(target)

    def run_kernel(call):
        kernels = _C.sources_of(call.description, chip, call.example()).kernels
        listings.extend(_C.compile(each.text, chip).assembly for each in kernels)
        return runner_for(target, edit)(call)

    result, fallbacks = trace(function, place(args, target), run_kernel)
    assert listings and not fallbacks, fallbacks
    return result.cpu(), listings
