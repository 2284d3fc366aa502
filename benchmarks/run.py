"""Every figure of docs/performance.md, for the CPU and for a GPU if there is one."""

import argparse
import functools
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from fly_torch import _backend, _native, _trace
from fly_torch._ops import Call
from timing import gpu_time, host_times, keep_freed_memory
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from workloads import WORKLOADS, Workload

Row = dict[str, Any]

GPU_SHAPE, CPU_SHAPE = (14336, 4096), (4096, 4096)
ROTATED_BYTES = 250e6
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


@functools.cache
def gpu_bytes_per_us() -> float:
    source = torch.randint(256, (1 << 30,), dtype=torch.uint8, device="cuda")
    destination = torch.empty_like(source)
    return 2 * source.nbytes / gpu_time([lambda: destination.copy_(source)] * 4)


def gpu_decode(workload: Workload) -> Row:
    copies = [workload.make(*GPU_SHAPE, "cuda")]
    while len(copies) * total_bytes(copies[0]) < ROTATED_BYTES:
        copies.append(workload.make(*GPU_SHAPE, "cuda"))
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
        return timed(_trace.run_natively, call)

    # A shape that nothing else here uses, so that no cache has its kernel.
    rewrite = _backend.rewrite_graph
    _backend.rewrite_graph = functools.partial(timed, rewrite)
    _trace.trace(workload.decode, workload.make(96, 4096, device), run_kernel)
    _backend.rewrite_graph, cold_seconds = rewrite, seconds

    parts = workload.make(1, 256, device)
    output, _ = _trace.trace(workload.decode, parts, run_kernel)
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


def print_table(title: str, rows: dict[str, Row]) -> None:
    columns = list(next(iter(rows.values())))
    print(f"\n{title}\n{'':<9}" + "".join(f"{column:>13}" for column in columns))
    for name, row in rows.items():
        missed = [each for each in columns if row[each] >= TARGETS.get(each, float("inf"))]
        cells = "".join(f"{row[column]:>13.2f}" for column in columns)
        print(
            f"{name:<9}{cells}" + (f"  MISSED: {', '.join(missed)}" if missed else ""), flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="only this one")
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"))
    options = parser.parse_args()
    devices = (
        [options.device] if options.device else ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    )

    keep_freed_memory()
    torch.manual_seed(0)
    machine = {"torch": str(torch.__version__)}
    if "cpu" in devices:
        cpu = _native.request("device", runtime="cpu", ordinal=0)["description"]
        machine["cpu"] = f"{cpu}, {torch.get_num_threads()} threads"
        machine["Inductor's CPU code"] = str(torch._inductor.cpu_vec_isa.pick_vec_isa())
    if "cuda" in devices:
        machine["gpu"] = (
            f"{torch.cuda.get_device_name()}, copies {gpu_bytes_per_us() / 1e6:.2f} TB/s"
        )
    print("; ".join(f"{label}: {value}" for label, value in machine.items()))

    tables = {}
    for device in devices:
        shape, decode = (CPU_SHAPE, cpu_decode) if device == "cpu" else (GPU_SHAPE, gpu_decode)
        measures: dict[str, Callable[[Workload], Row]] = {
            f"{device}: overheads": functools.partial(overheads, device=device),
            f"{device}: decode {shape[0]} x {shape[1]}": decode,
        }
        for title, measure in measures.items():
            tables[title] = {name: measure(workload) for name, workload in WORKLOADS.items()}
            print_table(title, tables[title])
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(
        json.dumps({"machine": machine, "targets": TARGETS, **tables}, indent=1)
    )
    print(f"\nwrote {options.json}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FLY_TORCH_CACHE=folder, CUDA_CACHE_DISABLE="1")
        main()
