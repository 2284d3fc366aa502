"""Decodes by themselves, and what a compile and a call cost."""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fly_torch._frontend import backend, trace
from fly_torch._frontend.calls import Call
from fly_torch._tools.timing import gpu_bytes_per_us, gpu_time, host_times, rotation
from fly_torch._tools.workloads import WORKLOADS, Workload
from report import Row, Tables, main, print_table
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

GPU_SHAPE, CPU_SHAPE = (14336, 4096), (4096, 4096)
# The figure that each column must stay under.
TARGETS = {
    "x floor": 1.15,
    "x Inductor": 1.0,
    "x fill": 1.5,
    "compile ms": 300,
    "over neg us": 5,
    "extra bytes": 1,
}


def total_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def compiled_pair(workload: Workload, parts: Sequence[Tensor]) -> dict[str, Callable[..., Tensor]]:
    torch.compiler.reset()
    ours = torch.compile(workload.decode, backend="fly", options={"strict": True}, dynamic=False)
    if not torch.equal(ours(*parts).view(torch.int16), workload.decode(*parts).view(torch.int16)):
        raise SystemExit(f"{workload.decode.__name__} differs from eager")
    return {"fly": ours, "Inductor": torch.compile(workload.decode, dynamic=False)}


def gpu_decode(workload: Workload) -> Row:
    make = functools.partial(workload.make, *GPU_SHAPE, "cuda")
    copies = rotation(make, total_bytes(make()))
    times = {
        name: gpu_time([functools.partial(function, *parts) for parts in copies])
        for name, function in compiled_pair(workload, copies[0]).items()
    }
    floor = total_bytes([*copies[0], workload.decode(*copies[0])]) / gpu_bytes_per_us()
    return {
        "floor us": floor,
        "fly us": times["fly"],
        "Inductor us": times["Inductor"],
        "x floor": times["fly"] / floor,
        "x Inductor": times["fly"] / times["Inductor"],
    }


def cpu_decode(workload: Workload) -> Row:
    parts = workload.make(*CPU_SHAPE, "cpu")
    pair = {
        name: functools.partial(f, *parts) for name, f in compiled_pair(workload, parts).items()
    }
    fill = functools.partial(torch.full, CPU_SHAPE, 1.5, dtype=torch.bfloat16)
    times = host_times({"fill": fill, "fly": pair["fly"]}, rounds=15, calls=10)
    times |= host_times({"Inductor": pair["Inductor"]}, rounds=3, calls=2)
    ratios = {
        "x fill": times["fly"] / times["fill"],
        "x Inductor": times["fly"] / times["Inductor"],
    }
    return {f"{name} us": value for name, value in times.items()} | ratios


def allocated_bytes(work: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


def overheads(workload: Workload, device: str) -> Row:
    """Our share of a cold compile is finding the region, and then the op's first call."""
    seconds = 0.0
    calls: list[Call] = []

    def timed(function: Callable[..., Any], *args: Any) -> Any:
        nonlocal seconds
        start = time.perf_counter()
        result = function(*args)
        seconds += time.perf_counter() - start
        return result

    def run_kernel(call: Call) -> Any:
        calls.append(call)
        return timed(trace.run_natively, call)

    # A shape that nothing else here uses, so that no cache has its kernel.
    rewrite = backend.rewrite_graph
    backend.rewrite_graph = functools.partial(timed, rewrite)
    trace.trace(workload.decode, workload.make(96, 4096, device), run_kernel)
    backend.rewrite_graph, cold_seconds = rewrite, seconds

    parts = workload.make(1, 256, device)
    output, _ = trace.trace(workload.decode, parts, run_kernel)
    op, args = calls[-1].pack()
    neg = functools.partial(torch.ops.aten.neg.default, output.float())
    times = host_times({"op": functools.partial(op, *args), "neg": neg}, rounds=21, calls=300)
    compiled = functools.partial(compiled_pair(workload, parts)["fly"], *parts)
    return {
        "compile ms": cold_seconds * 1e3,
        "call us": times["op"],
        "neg us": times["neg"],
        "over neg us": times["op"] - times["neg"],
        "extra bytes": allocated_bytes(compiled) - output.nbytes,
    }


def missed(_name: str, row: Row) -> list[str]:
    return [column for column, value in row.items() if value >= TARGETS.get(column, float("inf"))]


def measure(device: str, _options: object) -> Tables:
    shape, decode = (CPU_SHAPE, cpu_decode) if device == "cpu" else (GPU_SHAPE, gpu_decode)
    measures: dict[str, Callable[[Workload], Row]] = {
        f"{device}: overheads": functools.partial(overheads, device=device),
        f"{device}: decode {shape[0]} x {shape[1]}": decode,
    }
    tables = {}
    for title, row_of in measures.items():
        tables[title] = {name: row_of(workload) for name, workload in WORKLOADS.items()}
        print_table(title, tables[title], missed)
    return tables


if __name__ == "__main__":
    main(argparse.ArgumentParser(description=__doc__), "decodes", measure)
