"""Times products in phases on this GPU, and fits their cycles in Schedule/Blocking.cpp."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import fit_cycles
import fly_torch
import torch
from fit_cycles import Timing, in_microseconds, regret
from fitting import Formula, constants_of, error_of, fit, print_beside
from fly_torch._frontend.chips import target_of
from fly_torch._tools.timing import gpu_time, rotation
from fly_torch._tools.workloads import WORKLOADS
from processes import alone
from variants import Problem, gather, launch, parser_for, ranked

PANELS, TILES, SPLITS = [16, 32, 64, 128, 256], [32, 64], [1, 2, 4, 8]
STREAMS_EACH = [1, 2]


class Trial(NamedTuple):
    kernels: list[str]
    # The bytes of each buffer.
    workspace: list[int]
    cycles: Formula


def trials_of(problem: Problem, device: str, chip: str, ranks: list[int]) -> Iterator[Trial]:
    operands = problem.operands(device)
    panels = [each for each in PANELS if each <= problem.batch][-2:]
    processors = int(re.findall(r"processors=(\d+)", chip + ":processors=132")[0])
    divisions = [f"splits={each}" for each in SPLITS]
    divisions += [f"streams={each * processors}" for each in STREAMS_EACH]
    for panel, tile, division in itertools.product(panels, TILES, divisions):
        sources = problem.sources(operands, f"{chip}:panel={panel}:tile={tile}:{division}")
        for rank in ranks if sources.workspace else ():
            stage, multiply, *finish = (each.text for each in sources.kernels)
            variant = ranked(multiply, chip, rank)
            yield Trial([stage, variant.text, *finish], sources.workspace, variant.cycles)


def _run(kernels: Sequence[fly_torch.Kernel], tensors: Sequence[torch.Tensor]) -> None:
    for kernel in kernels:
        launch(kernel, tensors)


def measure(problems: list[Problem], ranks: list[int]) -> list[Timing]:
    chip, timings = target_of(torch.device("cuda:0")), []
    trials = {each: list(trials_of(each, "cuda", chip, ranks[:3])) for each in problems}
    with alone():
        for problem in problems:
            x, *parts = problem.operands("cuda")
            make = functools.partial(WORKLOADS[problem.workload].make, problem.n, problem.k, "cuda")
            copies = rotation(make, sum(part.nbytes for part in parts))
            out = x.new_empty(problem.batch, problem.n)
            for texts, sizes, cycles in trials[problem]:
                kernels = [*map(fly_torch.Kernel, texts)]
                workspace = [x.new_empty(size, dtype=torch.uint8) for size in sizes]
                calls = [
                    functools.partial(_run, kernels, [x, *it, out, *workspace]) for it in copies
                ]
                timings.append(Timing(problem, cycles, gpu_time(calls, least=8, replays=3)))
    return timings


def refit(timings: Sequence[Timing], one_launch: Sequence[Timing]) -> list[dict[str, float]]:
    """The clock is that of products in one launch, so that the two kinds of estimate compare."""
    clock = fit_cycles.refit(one_launch)[0]
    formulas = [in_microseconds(each.cycles, clock) for each in timings]
    times, old = [each.microseconds for each in timings], constants_of(formulas)
    own = [name for name in old if name.startswith(("kRing", "kPhase", "kHandover"))]
    return [
        {name: constants[name] for name in own}
        | {
            "error, %": 100 * error_of(formulas, constants, times),
            "first choice over fastest, %": 100 * regret(timings, constants),
        }
        for constants in (old, fit(formulas, times, only=own))
    ]


def _measure_first_choices(problems: list[Problem], _ranks: list[int]) -> list[Timing]:
    return fit_cycles.measure(problems, [0])


if __name__ == "__main__":
    options = parser_for(__doc__).parse_args()
    in_phases, in_one = (
        gather(each, options, least_batch=PANELS[0]) for each in (measure, _measure_first_choices)
    )
    print(f"{len(in_phases)} timings on {torch.cuda.get_device_name()}")
    print_beside(*refit(in_phases, in_one))
