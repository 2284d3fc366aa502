"""The schedules that a GPU product can take, each with the compiler's estimates for it."""

import argparse
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar
from unittest import mock

import fly_torch
import torch
import torch.nn.functional as F
from fitting import Formula
from fly_torch import _C
from fly_torch._frontend.calls import Call
from fly_torch._frontend.chips import target_of
from fly_torch._frontend.trace import trace
from fly_torch._tools.workloads import SHAPES, WORKLOADS
from processes import side_by_side
from torch import Tensor

Sample = TypeVar("Sample")

# Places in the compiler's ranking: the best few, and poor ones that tell the constants apart.
QUICK_RANKS = [0, 1, 2, 4, 8, 16, 32, 64]
RANKS = [*range(7), 8, 12, 16, 24, 32, 48, 64]
# A setting of a chip: no product has phases with so narrow a panel.
ONE_LAUNCH = ":panel=1"


class Problem(NamedTuple):
    workload: str
    n: int
    k: int
    batch: int

    def operands(self, device: str, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
        x = torch.randn(self.batch, self.k, dtype=dtype, device=device)
        return [x, *WORKLOADS[self.workload].make(self.n, self.k, device)]

    def sources(self, operands: Sequence[Tensor], chip: str) -> _C.Sources:
        decode, found = WORKLOADS[self.workload].decode, []

        def note(call: Call) -> list[Tensor]:
            addresses = [each.data_ptr() for each in operands]
            places = [addresses.index(each.data_ptr()) for each in call.tensors]
            ordered = call.reordered(sorted(range(len(places)), key=places.__getitem__))
            found.append(_C.sources_of(ordered.description, chip, ordered.example()))
            return call.allocate_outputs()

        trace(lambda x, *parts: F.linear(x, decode(*parts).to(x.dtype)), operands, note)
        return found[0]

    def kernel(self, operands: Sequence[Tensor], chip: str | None = None) -> str | None:
        """The text of the product in one launch. None if the compiler would not fuse it."""
        sources = self.sources(operands, (chip or target_of(operands[0].device)) + ONE_LAUNCH)
        return None if sources.unfused else sources.kernels[0].text


class Variant(NamedTuple):
    text: str
    assembly: str
    cycles: Formula
    registers: Formula


def _compile(text: str, chip: str) -> Variant:
    with tempfile.TemporaryFile("w+") as log, mock.patch.dict(os.environ, FLY_TORCH_LOG="1"):
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            assembly = _C.compile(text, chip).assembly
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        log.seek(0)
        (estimate,) = re.findall(r"(?m)^\[fly-torch\] estimate: (.*)", log.read())
    return Variant(text, assembly, **json.loads(estimate))


def ranked(text: str, chip: str, rank: int) -> Variant:
    def with_rank(end: re.Match[str]) -> str:
        return f"  }} {{{', '.join(filter(None, [end[1], f'variant = {rank} : i32']))}}}"

    # The brace that ends the fly.contract, and its attributes.
    return _compile(re.sub(r"(?m)^  }(?: {(.*)})?$", with_rank, text) if rank else text, chip)


def variants_of(problem: Problem, device: str, chip: str, ranks: list[int]) -> Iterator[Variant]:
    text = problem.kernel(problem.operands(device), chip)
    assert text, f"{problem} is not fused"
    return (ranked(text, chip, rank) for rank in ranks)


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="about a quarter of the cases")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    return parser


def gather(
    measure: Callable[..., list[Sample]],
    options: argparse.Namespace,
    *arguments: object,
    least_batch: int = 1,
) -> list[Sample]:
    """Calls `measure(problems, ranks, *arguments)` in several processes, on a share each."""
    shapes = SHAPES[:2] if options.quick else SHAPES
    batches = [1, 16, 64, 256] if options.quick else [1, 16, 32, 64, 128, 256]
    cases = itertools.product(options.workloads, shapes, batches)
    problems = [Problem(name, n, k, batch) for name, (n, k), batch in cases if batch >= least_batch]
    ranks, jobs = QUICK_RANKS if options.quick else RANKS, min(options.jobs, len(problems))
    shares = [(problems[first::jobs], ranks, *arguments) for first in range(jobs)]
    return list(itertools.chain.from_iterable(side_by_side(measure, shares)))


def launch(kernel: fly_torch.Kernel, tensors: Sequence[Tensor], *sizes: int) -> None:
    """On torch's stream, and by addresses, so that a graph can capture it."""
    addresses = [tensor.data_ptr() for tensor in tensors]
    if tensors[0].is_cpu:
        kernel(*addresses, *sizes)
    else:
        device, stream = "hip" if torch.version.hip else "cuda", torch.cuda.current_stream()
        kernel(*addresses, *sizes, device=device, stream=stream.cuda_stream)
