"""Times the schedules of products on this GPU, and fits the cycles of Schedule/Blocking.cpp."""

import functools
import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import fly_torch
import torch
from fitting import Constants, Formula, error_of, evaluate, fit, print_beside
from fly_torch._frontend.chips import target_of
from fly_torch._tools.timing import gpu_time, rotation
from fly_torch._tools.workloads import WORKLOADS
from processes import alone
from variants import Problem, gather, launch, parser_for, variants_of

# They turn cycles into time and change no ranking, so they are fitted for the old constants too.
CLOCK = {"cycles in a microsecond": 1755.0, "microseconds of a launch": 2.0}


class Timing(NamedTuple):
    problem: Problem
    cycles: Formula
    microseconds: float


def _tensors(problem: Problem) -> list[torch.Tensor]:
    x, *parts = problem.operands("cuda")
    return [x, *parts, x.new_empty(problem.batch, problem.n)]


def measure(problems: list[Problem], ranks: list[int]) -> list[Timing]:
    chip = target_of(torch.device("cuda:0"))
    compiled = {
        problem: [
            (fly_torch.Kernel(each.text), each.cycles)
            for each in variants_of(problem, "cuda", chip, ranks)
        ]
        for problem in problems
    }
    # The first launch compiles and loads, which is better done side by side.
    for problem, variants in compiled.items():
        tensors = _tensors(problem)
        for kernel, _ in variants:
            launch(kernel, tensors)
        torch.cuda.synchronize()

    timings = []
    with alone():
        for problem, variants in compiled.items():
            x, *parts, out = _tensors(problem)
            make = functools.partial(WORKLOADS[problem.workload].make, problem.n, problem.k, "cuda")
            copies = rotation(make, sum(part.nbytes for part in parts))
            for kernel, cycles in variants:
                calls = [functools.partial(launch, kernel, [x, *each, out]) for each in copies]
                timings.append(Timing(problem, cycles, gpu_time(calls, least=16, replays=3)))
    return timings


def in_microseconds(cycles: Formula, clock: Constants = CLOCK) -> Formula:
    rate, overhead = ({name: clock[name]} for name in CLOCK)
    return ["+", ["/", cycles, rate], overhead]


def regret(timings: Sequence[Timing], constants: Constants) -> float:
    """How much longer than the fastest schedule the one that is ranked first takes, on average."""
    ratios = []
    for _, group in itertools.groupby(timings, lambda timing: timing.problem):
        _, cycles, times = zip(*group, strict=True)
        ratios.append(times[int(evaluate(cycles, constants).argmin())] / min(times))
    return statistics.geometric_mean(ratios) - 1


def refit(timings: Sequence[Timing]) -> list[dict[str, float]]:
    """The old constants and the new, each with how well they do."""
    formulas = [in_microseconds(each.cycles) for each in timings]
    times = [each.microseconds for each in timings]
    return [
        constants
        | {
            "error, %": 100 * error_of(formulas, constants, times),
            "first choice over fastest, %": 100 * regret(timings, constants),
        }
        for constants in (fit(formulas, times, only=CLOCK), fit(formulas, times))
    ]


if __name__ == "__main__":
    measured = gather(measure, parser_for(__doc__).parse_args())
    print(f"{len(measured)} timings on {torch.cuda.get_device_name()}")
    print_beside(*refit(measured))
