"""`F.linear(x, decode(*packed))` beside its floor, Inductor and hand-written kernels."""

import argparse
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import peers
import torch
import torch.nn.functional as F
from decodes import CPU_SHAPE, GPU_SHAPE, total_bytes
from fly_torch._tools.timing import (
    gpu_bytes_per_us,
    gpu_operations_per_us,
    gpu_time,
    host_times,
    rotation,
)
from fly_torch._tools.workloads import BATCHES, WORKLOADS
from plot import plot_against_batch
from report import Row, Tables, main, print_table
from torch import Tensor

GPU_SHAPES = [(4096, 4096), GPU_SHAPE, (28672, 8192)]
GPU_BATCHES = [1, 16, 48, 128, 256, 512, 1024, 4096]
CPU_BATCHES = [1, 16, 256]
COOLING_SECONDS = 0.1
# At batches up to 16: a workload's time over int4's, and on a CPU over torch's own kernel's.
OVER_INT4 = {"nf4": 1.25, "q4_k": 1.25, "ternary": 1.25, "mxfp6": 1.6}
OVER_TORCH = {"mxfp6": 1 / 0.6}


def compiled_linear(name: str, **options: Any) -> Callable[..., Tensor]:
    """Each batch size is compiled by itself, which is Inductor's best case."""
    decode = WORKLOADS[name].decode
    return torch.compile(lambda x, *parts: F.linear(x, decode(*parts)), dynamic=False, **options)


def checked_linear(name: str, x: Tensor, parts: Sequence[Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()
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


def gpu_rows(n: int, k: int, options: Any) -> dict[str, Row]:
    dense = rotation(lambda: torch.randn(n, k, dtype=torch.bfloat16, device="cuda"), 2 * n * k)
    copies, others = {}, {}
    for name in options.workloads:
        make = functools.partial(WORKLOADS[name].make, n, k, "cuda")
        copies[name] = rotation(make, total_bytes(make()))
        others[name] = peer_layers(name, n, k, options.without)

    rows: dict[str, Row] = {}
    # Small batches come first: a large one heats the card, and slows what follows it.
    for m, name in itertools.product(sorted(options.batches), options.workloads):
        x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
        functions = {"fly": checked_linear(name, x, copies[name][0])}
        if (n, k) == GPU_SHAPE and "Inductor" not in options.without:
            functions["Inductor"] = compiled_linear(name)
            if m == 1:
                tuned = {"coordinate_descent_tuning": True}
                functions["tuned"] = compiled_linear(name, options=tuned)
        calls = {
            label: [functools.partial(function, x, *parts) for parts in copies[name]]
            for label, function in functions.items()
        }
        for peer, layers in others[name].items():
            if m >= BATCHES[-1] and peer != "Humming":
                continue
            calls[peer] = [functools.partial(layer, x) for layer in layers]
        calls["cuBLAS"] = [functools.partial(F.linear, x, weight) for weight in dense]

        reading = total_bytes(copies[name][0]) / gpu_bytes_per_us()
        row = {"floor": max(reading, 2 * m * n * k / gpu_operations_per_us())}
        for label, each in calls.items():
            time.sleep(COOLING_SECONDS)
            row[label] = gpu_time(each, least=9 if m < BATCHES[-1] else 3)
        if "tuned" in row:
            row["Inductor"] = min(row["Inductor"], row.pop("tuned"))
        rows[f"{name} {m}"] = row
    return rows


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
    for n, k in options.shapes:
        title = f"cuda: {n} x {k}, microseconds by workload and batch"
        rows = tables[title] = gpu_rows(n, k, options)
        print_table(title, rows, functools.partial(missed_on_gpu, rows, (n, k) == GPU_SHAPES[-1]))
        if (n, k) == GPU_SHAPE and "int4" in options.workloads:
            heading = f"int4, {n} x {k}, {torch.cuda.get_device_name()}"
            plot_against_batch(
                {m: rows[f"int4 {m}"] for m in sorted(options.batches)},
                heading,
                options.output / "products.png",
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
    main(parser, "products", measure)
