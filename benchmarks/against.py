"""This build's decodes and products beside another build's, in turns on one machine.

Each build runs in processes of its own, which use only the public API. All compile side by side,
and then one at a time is timed.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

PACKAGE = Path(__file__).parents[1] / "python"
SHAPES = {"cpu": (4096, 4096), "cuda": (14336, 4096)}
# No batch is the decode by itself.
BATCHES = {"cpu": [0, 1, 16], "cuda": [0, 1, 16, 64, 256, 4096]}
SLOWEST = 1.03


class Case(NamedTuple):
    workload: str
    batch: int
    dtype: str


def tool(name: str) -> Any:
    """This checkout's, whichever build is being timed."""
    return importlib.import_module(name)


@functools.cache
def copies_of(workload: str, device: str, dtype: torch.dtype) -> list[list[torch.Tensor]]:
    def make() -> list[torch.Tensor]:
        parts = tool("workloads").WORKLOADS[workload].make(*SHAPES[device], device)
        return [each.to(dtype) if each.dtype == torch.bfloat16 else each for each in parts]

    torch.manual_seed(0)
    size = sum(part.nbytes for part in make())
    return [make()] if device == "cpu" else tool("timing").rotation(make, size)


def timer_of(case: Case, device: str) -> Callable[[], float]:
    workloads, timing, dtype = tool("workloads"), tool("timing"), getattr(torch, case.dtype)
    decode = workloads.WORKLOADS[case.workload].decode
    x = torch.randn(case.batch, SHAPES[device][1], dtype=dtype, device=device)

    def function(*parts: torch.Tensor) -> Any:
        return F.linear(x, decode(*parts)) if case.batch else decode(*parts)

    compiled = torch.compile(function, backend="fly", dynamic=False, options={"strict": True})
    calls = [functools.partial(compiled, *each) for each in copies_of(case.workload, device, dtype)]

    def measure() -> float:
        # What the workloads round to.
        workloads.BF16 = dtype
        if device == "cuda":
            return float(timing.gpu_time(calls, least=3 if case.batch > 256 else 9))
        return float(timing.host_times({"": calls[0]}, 1, 10 if case.batch == 1 else 1)[""])

    measure()
    return measure


def serve(package: str, cases: Sequence[Case], device: str, driver: Connection) -> None:
    sys.path.insert(0, package)
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    tool("timing").keep_freed_memory()
    timers = {case: timer_of(case, device) for case in cases}
    driver.send(sys.modules["fly_torch"].__file__)
    while case := driver.recv():
        driver.send(timers[case]())


def start(package: Path, cases: Sequence[Case], device: str) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    arguments = (str(package), cases, device, theirs)
    multiprocessing.get_context("spawn").Process(target=serve, args=arguments, daemon=True).start()
    return ours


def compare(packages: Sequence[Path], groups: Sequence[Sequence[Case]], options: Any) -> None:
    pairs = [[start(each, cases, options.device) for each in packages] for cases in groups]
    for pair in pairs:
        for package, worker in zip(packages, pair, strict=True):
            if not Path(found := worker.recv()).is_relative_to(package):
                raise SystemExit(f"expected the build in {package}, but imported {found}")

    print(f"{'microseconds':<28}{'this':>10}{'other':>10}{'ratio':>8}")
    for cases, pair in zip(groups, pairs, strict=True):
        for case in cases:
            times: list[list[float]] = [[], []]
            for turn in range(options.turns):
                for side in (turn % 2, 1 - turn % 2):
                    pair[side].send(case)
                    times[side].append(pair[side].recv())
            ratio = statistics.median(this / other for this, other in zip(*times, strict=True))
            label = f"{case.workload} {case.dtype} {case.batch or 'decode'}"
            cells = "".join(f"{statistics.median(each):>10.1f}" for each in times)
            print(f"{label:<28}{cells}{ratio:>8.3f}{'  MISSED' * (ratio > SLOWEST)}", flush=True)
        for worker in pair:
            worker.send(None)


def main() -> None:
    sys.path.append(str(PACKAGE / "fly_torch/_tools"))
    workloads = list(tool("workloads").WORKLOADS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the folder that holds the other fly_torch")
    parser.add_argument("--device", choices=SHAPES, default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--batches", nargs="+", type=int, help="0 is the decode by itself")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"])
    parser.add_argument("--turns", type=int, default=21)
    options = parser.parse_args()

    batches = options.batches or BATCHES[options.device]
    groups = [
        [Case(workload, batch, dtype) for dtype in options.dtypes for batch in batches]
        for workload in options.workloads
    ]
    if options.device == "cpu":
        groups = [[case for cases in groups for case in cases]]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FLY_TORCH_CACHE=folder, TORCHINDUCTOR_COMPILE_THREADS="1")
        compare([PACKAGE.resolve(), options.other.resolve()], groups, options)


if __name__ == "__main__":
    main()
