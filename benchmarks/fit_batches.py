"""Times a fused product against a decode and torch's own product, and fits the largest batch that
the compiler should fuse."""

import argparse
import functools
import re
import statistics
from collections.abc import Callable, Mapping, Sequence

import fly_torch
import torch
import torch.nn.functional as F
from fitting import print_beside
from fly_torch._tools.timing import gpu_time, host_times, keep_freed_memory
from fly_torch._tools.workloads import WORKLOADS
from variants import Problem, launch

BATCHES = [16, 32, 64, 128, 256, 512, 1024]
# For each batch, the time of the fused product over that of the two steps.
Ratios = Mapping[int, float]


def _time(candidates: Mapping[str, Callable[[], object]], device: str) -> dict[str, float]:
    if device == "cpu":
        return host_times(candidates, rounds=3, calls=1)
    return {name: gpu_time([work], least=4) for name, work in candidates.items()}


def measure(problem: Problem, device: str, dtype: torch.dtype) -> Ratios:
    """A kernel with a symbolic batch is right for any, so it also runs where it is not chosen."""
    x, *parts = problem.operands(device, dtype)
    torch._dynamo.mark_dynamic(x, 0)
    text = problem.kernel([x, *parts])
    assert text, f"{problem} is not fused"
    decode = WORKLOADS[problem.workload].decode
    weights = torch.compile(lambda *parts: decode(*parts).to(dtype), backend="fly", dynamic=False)

    def ratio(batch: int) -> float:
        x = torch.randn(batch, problem.k, dtype=dtype, device=device)
        kernel = fly_torch.Kernel(re.sub(r"\] for \d+ lhs", f"] for {batch} lhs", text))
        tensors = [x, *parts, x.new_empty(batch, problem.n)]
        fused = functools.partial(launch, kernel, tensors, batch)
        times = _time({"fused": fused, "apart": lambda: F.linear(x, weights(*parts))}, device)
        return times["fused"] / times["apart"]

    return {batch: ratio(batch) for batch in BATCHES}


def regret(measured: Sequence[Ratios], largest: int) -> float:
    """How much longer than the faster way the chosen one takes, on average."""
    chosen_over_other = (
        ratio if batch <= largest else 1 / ratio
        for ratios in measured
        for batch, ratio in ratios.items()
    )
    return statistics.geometric_mean(max(each, 1) for each in chosen_over_other) - 1


def refit(measured: Sequence[Ratios], old: int) -> list[dict[str, float]]:
    new = min([old, 0, *BATCHES], key=functools.partial(regret, measured))
    return [
        {"largest fused batch": each, "choice over fastest, %": 100 * regret(measured, each)}
        for each in (old, new)
    ]


def largest_fused(device: str, dtype: torch.dtype) -> int:
    """Of `BATCHES`, as the compiler chooses now."""
    for batch in reversed(BATCHES):
        problem = Problem("int4", 1024, 1024, batch)
        if problem.kernel(problem.operands(device, dtype)):
            return batch
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--shape", type=int, nargs=2, metavar=("N", "K"), default=[14336, 4096])
    options = parser.parse_args()
    keep_freed_memory()
    dtype, (n, k), measured = getattr(torch, options.dtype), options.shape, []
    print(f"{'fused over apart':16}", *(f"{batch:6}" for batch in BATCHES))
    for name in options.workloads:
        torch.compiler.reset()
        measured.append(measure(Problem(name, n, k, BATCHES[0]), options.device, dtype))
        print(f"{name:16}", *(f"{ratio:6.2f}" for ratio in measured[-1].values()))
    print_beside(*refit(measured, largest_fused(options.device, dtype)))


if __name__ == "__main__":
    main()
