"""`python -m fly_torch check`: right values and a first look at speed, on the device at hand."""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from fly_torch._tools.check import speeds, values
from fly_torch._tools.check.model import time_model
from fly_torch._tools.workloads import WORKLOADS

Write = Callable[[str], None]


def check(device: str, write: Write) -> bool:
    """Writes as it goes, so that a fault that ends the process still shows where it was."""
    start = time.perf_counter()
    torch.manual_seed(0)
    failures = 0

    def attempt(label: str, work: Callable[[], str | None]) -> None:
        nonlocal failures
        write(f"{label:<46}")
        try:
            write(f"{work() or 'ok'}\n")
        except Exception as error:
            failures += 1
            write(f"FAILED: {type(error).__name__}: {str(error).strip()}\n")

    write(f"\nValues on {device}\n")
    for label, case in values.cases():
        attempt(label, functools.partial(case, device))

    write(f"\nSpeed on {device}\n")
    attempt("measured bandwidth", functools.partial(speeds.describe_memory, device))
    vendor = speeds.choose_vendor(device)
    for batch in speeds.batches(device):
        dense = functools.partial(speeds.time_dense, batch, device)
        attempt(f"bfloat16 by {vendor}, batch {batch}", dense)
        for name in WORKLOADS:
            packed = functools.partial(speeds.time_product, name, batch, device)
            attempt(f"{name}, batch {batch}", packed)
    attempt("a small model, values and speed", functools.partial(time_model, device))

    verdict = f"{failures} FAILED" if failures else "All is well"
    write(f"\n{verdict}, after {time.perf_counter() - start:.0f} s.\n")
    return not failures


def write_report(device: str, path: Path, heading: str) -> bool:
    """Checks, and writes to the file and to standard output."""
    with path.open("w") as report:

        def write(text: str) -> None:
            for stream in (report, sys.stdout):
                print(text, end="", file=stream, flush=True)

        write(heading)
        passed = check(device, write)
    print(f"This report is in {path}.")
    return passed
