"""What all benchmarks print and write."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from fly_torch import _C
from fly_torch._tools.timing import gpu_bytes_per_us, keep_freed_memory

Row = dict[str, float]
Tables = dict[str, dict[str, Row]]


def print_table(
    title: str, rows: Mapping[str, Row], missed: Callable[[str, Row], list[str]]
) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    width = max(map(len, rows)) + 2
    print(f"\n{title}\n{'':<{width}}" + "".join(f"{column:>12}" for column in columns))
    for name, row in rows.items():
        cells = "".join(f"{row[each]:>12.2f}" if each in row else " " * 12 for each in columns)
        misses = ", ".join(missed(name, row))
        print(f"{name:<{width}}{cells}" + (f"  MISSED: {misses}" if misses else ""), flush=True)


def _describe(devices: Sequence[str]) -> dict[str, str]:
    machine = {"torch": str(torch.__version__)}
    if "cpu" in devices:
        cpu = _C.device("cpu", 0).description
        machine["cpu"] = f"{cpu}, {torch.get_num_threads()} threads"
        machine["Inductor's CPU code"] = str(torch._inductor.cpu_vec_isa.pick_vec_isa())
    if "cuda" in devices:
        copies = f"reads and writes {gpu_bytes_per_us() / 1e6:.2f} TB/s"
        machine["gpu"] = f"{torch.cuda.get_device_name()}, {copies}"
    return machine


def main(
    parser: argparse.ArgumentParser,
    name: str,
    measure: Callable[[str, Any], Tables],
    devices: Sequence[str] = ("cpu", "cuda"),
) -> None:
    """`measure` takes a device and the parsed options."""
    parser.add_argument("--device", choices=devices, help="only this one")
    parser.add_argument("--output", type=Path, default=Path("build"), help="the folder for results")
    options = parser.parse_args()
    present = [each for each in devices if each == "cpu" or torch.cuda.is_available()]
    devices = [options.device] if options.device else present
    options.output.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FLY_TORCH_CACHE=folder, CUDA_CACHE_DISABLE="1")
        keep_freed_memory()
        torch.manual_seed(0)
        machine = _describe(devices)
        print("; ".join(f"{label}: {value}" for label, value in machine.items()))
        tables = {title: rows for each in devices for title, rows in measure(each, options).items()}

    path = options.output / f"{name}.json"
    path.write_text(json.dumps({"machine": machine, **tables}, indent=1))
    print(f"\nwrote {path}")
