"""`F.linear(x, decode(*packed))` beside its floor, Inductor and hand-written kernels."""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import peers
import torch
import torch.nn.functional as F
from decodes import CPU_SHAPE, GPU_SHAPE, total_bytes
from fly_torch._tools.timing import (
    Work,
    gpu_bytes_per_us,
    gpu_operations_per_us,
    gpu_time,
    host_times,
    rotation,
)
from fly_torch._tools.workloads import BATCHES, WORKLOADS
from plot import plot_against_batch
from processes import alone, side_by_side
from report import Row, Tables, main, print_table
from torch import Tensor

LARGEST = 28672, 8192
# The last four are Qwen3-32B's, Gemma 3 27B's and Flux's. No estimate was fitted to them.
GPU_SHAPES = [GPU_SHAPE, (3584, 18944), (1024, 4096), LARGEST]
GPU_SHAPES += [(25600, 5120), (5120, 25600), (21504, 5376), (12288, 3072)]
GPU_BATCHES = [1, 16, 48, 128, 256, 512, 1024, 4096]
CPU_BATCHES = [1, 16, 256]
COOLING_SECONDS = 0.05
# At batches up to 16: a workload's time over int4's, and on a CPU over torch's own kernel's.
OVER_INT4 = {"nf4": 1.25, "q4_k": 1.25, "ternary": 1.25, "mxfp6": 1.6}
OVER_TORCH = {"mxfp6": 1 / 0.6}


def compiled_linear(name: str, **options: Any) -> Callable[..., Tensor]:
    """Each batch size is compiled by itself, which is Inductor's best case."""
    decode = WORKLOADS[name].decode
    return torch.compile(lambda x, *parts: F.linear(x, decode(*parts)), dynamic=False, **options)


def checked_linear(name: str, x: Tensor, parts: Sequence[Tensor]) -> Callable[..., Tensor]:
    ours = compiled_linear(name, backend="fly", options={"strict": True})
    exact = x[:16].float() @ WORKLOADS[name].decode(*parts).float().t()
    if not (ours(x, *parts)[:16] - exact).norm() < 2**-7 * exact.norm():
        raise SystemExit(f"{name} is outside its error bound at a batch of {len(x)}")
    return ours


def peer_layers(name: str, n: int, k: int, left_out: Sequence[str]) -> dict[str, list[peers.Layer]]:
    layers = {}
    for peer, make in peers.GPU_PEERS.get(name, {}).items():
        if peer not in left_out:
            with contextlib.suppress(ImportError):
                layers[peer] = rotation(functools.partial(make, n, k), n * k // 2)
    return layers


def gpu_calls(name: str, n: int, k: int, options: Any) -> dict[int, dict[str, list[Work]]]:
    """By batch and by candidate. All have been compiled."""
    dense = rotation(lambda: torch.randn(n, k, dtype=torch.bfloat16, device="cuda"), 2 * n * k)
    make = functools.partial(WORKLOADS[name].make, n, k, "cuda")
    copies, others = rotation(make, total_bytes(make())), peer_layers(name, n, k, options.without)
    by_batch: dict[int, dict[str, Any]] = {}
    for m in sorted(options.batches):
        x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
        functions = {"fly": checked_linear(name, x, copies[0])}
        if (n, k) == GPU_SHAPE and "Inductor" not in options.without:
            functions["Inductor"] = compiled_linear(name)
            if m == 1:
                functions["tuned"] = compiled_linear(
                    name, options={"coordinate_descent_tuning": True}
                )
        calls: dict[str, list[Work]] = {
            label: [functools.partial(function, x, *parts) for parts in copies]
            for label, function in functions.items()
        }
        for peer, layers in others.items():
            if m < BATCHES[-1] or peer == "Humming":
                calls[peer] = [functools.partial(layer, x) for layer in layers]
        by_batch[m] = calls | {"cuBLAS": [functools.partial(F.linear, x, it) for it in dense]}
        for each in by_batch[m].values():
            each[0]()
    return by_batch


def gpu_rows(name: str, n: int, k: int, options: Any, rates: tuple[float, float]) -> dict[str, Row]:
    """`rates` are the card's bytes and operations in a microsecond."""
    torch._dynamo.config.recompile_limit = 256
    rows: dict[str, Row] = {}
    stored = total_bytes(WORKLOADS[name].make(n, k, "cuda"))
    # Small batches come first: a large one heats the card, and slows what follows it.
    for m, calls in gpu_calls(name, n, k, options).items():
        row = rows[f"{name} {m}"] = {"floor": max(stored / rates[0], 2 * m * n * k / rates[1])}
        with alone():
            for label, each in calls.items():
                time.sleep(COOLING_SECONDS)
                row[label] = gpu_time(each, least=9 if m < BATCHES[-1] else 3)
            torch.cuda.empty_cache()
        if "tuned" in row:
            row["Inductor"] = min(row["Inductor"], row.pop("tuned"))
    return rows


def gpu_tables(options: Any) -> dict[tuple[int, int], dict[str, Row]]:
    """Each workload and shape compiles in a process of its own."""
    rates = gpu_bytes_per_us(), gpu_operations_per_us()
    cases: list[Any] = [
        (name, *each, options, rates) for each in options.shapes for name in options.workloads
    ]
    by_shape: dict[tuple[int, int], dict[str, Row]] = {each: {} for each in options.shapes}
    for first in range(0, len(cases), options.jobs):
        some = cases[first : first + options.jobs]
        for (_, n, k, *_), rows in zip(some, side_by_side(gpu_rows, some), strict=True):
            by_shape[n, k] |= rows
    return by_shape


def missed_on_gpu(rows: dict[str, Row], largest: bool, label: str, row: Row) -> list[str]:
    name, m = label.split()[0], int(label.split()[1])
    int4 = rows.get(f"int4 {m}", {})
    limits = {"Inductor": row.get("Inductor")}
    factor = 1.1 if m >= 256 else 1
    limits[f"{factor} x cuBLAS"] = factor * row["cuBLAS"]
    if name not in OVER_INT4:
        rivals = peers.GPU_PEERS["int4"] if m <= 16 else ["Marlin", "Humming"]
        limits |= {peer: row.get(peer, int4.get(peer)) for peer in rivals}
        limits["1.3 x floor"] = 1.3 * row["floor"] if largest and m <= 16 else None
    elif m <= 16 and int4:
        limits[f"{OVER_INT4[name]} x int4"] = OVER_INT4[name] * int4["fly"]
    return [target for target, limit in limits.items() if limit and row["fly"] > limit]


def cpu_row(name: str, m: int, options: Any) -> Row:
    torch.compiler.reset()
    x = torch.randn(m, CPU_SHAPE[1], dtype=torch.bfloat16)
    parts = WORKLOADS[name].make(*CPU_SHAPE, "cpu")
    candidates = {
        "fly": functools.partial(checked_linear(name, x, parts), x, *parts),
        "torch int4": functools.partial(peers.torch_cpu(*CPU_SHAPE), x),
    }
    row = host_times(candidates, *((21, 10) if m == 1 else (3, 1)))
    if "Inductor" not in options.without:
        row |= host_times({"Inductor": functools.partial(compiled_linear(name), x, *parts)}, 3, 1)
    return row


def missed_on_cpu(label: str, row: Row) -> list[str]:
    name, m = label.split()
    peer, factor = ("torch int4", OVER_TORCH.get(name, 1)) if m == "1" else ("Inductor", 1)
    return [peer] if peer in row and row["fly"] > factor * row[peer] else []


def measure(device: str, options: Any) -> Tables:
    tables: Tables = {}
    if device == "cpu":
        title = f"cpu: {CPU_SHAPE[0]} x {CPU_SHAPE[1]}, microseconds by workload and batch"
        tables[title] = {
            f"{name} {m}": cpu_row(name, m, options)
            for name in options.workloads
            for m in options.cpu_batches
        }
        print_table(title, tables[title], missed_on_cpu)
        return tables
    for (n, k), rows in gpu_tables(options).items():
        title = f"cuda: {n} x {k}, microseconds by workload and batch"
        tables[title] = rows
        print_table(title, rows, functools.partial(missed_on_gpu, rows, (n, k) == LARGEST))
        if (n, k) == GPU_SHAPE and "int4" in options.workloads:
            heading = f"int4, {n} x {k}, {torch.cuda.get_device_name()}"
            plot_against_batch(
                {m: rows[f"int4 {m}"] for m in sorted(options.batches)},
                heading,
                options.output / "products.png",
            )
    cells = [row for rows in tables.values() for row in rows.values() if "Humming" in row]
    if cells:
        ratio = statistics.geometric_mean(row["Humming"] / row["fly"] for row in cells)
        print(
            f"\nHumming takes {ratio:.3f} times our time, in the geometric mean; the target is 1.1"
        )
    return tables


def shape(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--shapes", nargs="+", type=shape, default=GPU_SHAPES, help="as 4096x4096")
    parser.add_argument("--batches", nargs="+", type=int, default=GPU_BATCHES)
    parser.add_argument("--cpu-batches", nargs="+", type=int, default=CPU_BATCHES)
    parser.add_argument("--without", nargs="+", default=[], help="peers, or Inductor, to leave out")
    parser.add_argument("--jobs", type=int, default=4, help="GPU processes, each of some 3 GB")
    main(parser, "products", measure)
