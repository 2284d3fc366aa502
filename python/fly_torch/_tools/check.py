"""`python -m fly_torch check`: right values and a first look at speed, on the device at hand."""

import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fly_torch._frontend.calls import Call
from fly_torch._frontend.trace import run_natively, trace
from fly_torch._tools import timing
from fly_torch._tools.workloads import WORKLOADS

Write = Callable[[str], None]

# Every workload rounds its weights to bfloat16.
_BOUND = 2**-7
# Ragged, so that tiles at the edges are tried too.
_ROWS, _DEPTH = 301, 1280


def _run_alone(function: Callable[..., Any], *args: Tensor) -> tuple[Any, Call]:
    """The function's result, and the one kernel of ours that computed all of it."""
    calls: list[Call] = []

    def run_kernel(call: Call) -> list[Tensor]:
        calls.append(call)
        return run_natively(call)

    result, fallbacks = trace(function, args, run_kernel)
    if fallbacks or len(calls) != 1:
        raise RuntimeError(f"{len(calls)} kernels ran, and these fell back: {fallbacks}")
    return result, calls[0]


def _require_equal(actual: Any, expected: Any) -> None:
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if wrong := int((got.cpu().view(torch.uint8) != wanted.cpu().view(torch.uint8)).sum()):
            raise RuntimeError(f"{wrong} of {got.nbytes} bytes differ from eager")


def _require_close(actual: Tensor, exact: Tensor) -> None:
    error = float((actual.cpu().double() - exact).norm() / exact.norm())
    if not error < _BOUND:
        raise RuntimeError(f"the relative error is {error:.3g}, and its bound {_BOUND:.3g}")


def _integer_ops(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return a + b, a * b, a >> (b & 7), a < b, a.maximum(b), a // (b & 62 | 1), a.float(), a.long()


def _check_integers(dtype: torch.dtype, device: str) -> None:
    values = (torch.arange(256) << 8 * dtype.itemsize - 8 | torch.arange(256)).to(dtype)
    a, b = (each.contiguous() for each in torch.meshgrid(values, values, indexing="ij"))
    _require_equal(_run_alone(_integer_ops, a.to(device), b.to(device))[0], _integer_ops(a, b))


def _check_decode(name: str, device: str) -> None:
    make, decode = WORKLOADS[name]
    parts = make(_ROWS, _DEPTH, device)
    _require_equal(_run_alone(decode, *parts)[0], decode(*parts))


def _linear(name: str) -> Callable[..., Tensor]:
    decode = WORKLOADS[name].decode
    return lambda x, *parts: F.linear(x, decode(*parts).to(x.dtype))


def _check_product(name: str, batch: int, dtype: torch.dtype, device: str) -> None:
    make, decode = WORKLOADS[name]
    parts, x = make(_ROWS, _DEPTH, device), torch.randn(batch, _DEPTH, dtype=dtype)
    exact = x.double() @ decode(*parts).cpu().double().t()
    _require_close(_run_alone(_linear(name), x.to(device), *parts)[0], exact)


def _check_experts(device: str) -> None:
    make, decode = WORKLOADS["mxfp4"]

    def experts(x: Tensor, ids: Tensor, blocks: Tensor, scales: Tensor) -> Tensor:
        return torch.bmm(x, decode(blocks[ids], scales[ids]).to(x.dtype).mT)

    parts = [part.unflatten(0, (4, -1)) for part in make(4 * _ROWS, _DEPTH, "cpu")]
    x, ids = torch.randn(3, 1, _DEPTH).bfloat16(), torch.tensor([3, 0, 2])
    actual, _ = _run_alone(experts, *(each.to(device) for each in (x, ids, *parts)))
    _require_close(actual, experts(x.double(), ids, *parts))


def _check_backend(device: str) -> None:
    """Through Inductor, at a batch that is left to the vendor's product."""
    make, decode = WORKLOADS["int4"]
    parts, x = make(_ROWS, _DEPTH, device), torch.randn(300, _DEPTH).bfloat16()
    compiled = torch.compile(_linear("int4"), backend="fly", options={"strict": True})
    exact = x.double() @ decode(*parts).cpu().double().t()
    _require_close(compiled(x.to(device), *parts), exact)


def _cases() -> Iterator[tuple[str, Callable[[str], None]]]:
    for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64):
        yield f"integer ops, {dtype}", functools.partial(_check_integers, dtype)
    for name in WORKLOADS:
        yield f"{name} decode", functools.partial(_check_decode, name)
        for batch, dtype in ((1, torch.bfloat16), (11, torch.float16), (40, torch.bfloat16)):
            check = functools.partial(_check_product, name, batch, dtype)
            yield f"{name} product, batch {batch}, {dtype}", check
    yield "float32 product", functools.partial(_check_product, "int4", 3, torch.float32)
    yield "gathered experts", _check_experts
    yield "torch.compile", _check_backend


def _microseconds(calls: Sequence[timing.Work], device: str) -> float:
    if device != "cpu":
        return timing.gpu_time(calls)
    return timing.host_times({"all": lambda: [call() for call in calls]}, 3, 1)["all"] / len(calls)


def _bytes_per_us(device: str) -> float:
    if device != "cpu":
        return timing.gpu_bytes_per_us()
    source, destination = torch.ones(1 << 25), torch.ones(1 << 25)
    return 2 * source.nbytes / _microseconds([lambda: torch.neg(source, out=destination)], device)


def _time_product(name: str, device: str, bandwidth: float) -> str:
    n, k = (4096, 4096) if device == "cpu" else (14336, 4096)
    parts = WORKLOADS[name].make(n, k, device)
    size = sum(part.nbytes for part in parts)
    x = torch.randn(1, k, device=device).bfloat16()
    _, call = _run_alone(_linear(name), x, *parts)

    def on_a_copy() -> timing.Work:
        copy = Call(call.description, [each.clone() for each in call.tensors], call.numbers)
        op, args = copy.pack()
        return functools.partial(op, *args)

    took = _microseconds(timing.rotation(on_a_copy, size), device)
    return f"{n} x {k}, batch 1: {took:.1f} us, {size / took / bandwidth:.0%} of the bandwidth"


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
    for label, case in _cases():
        attempt(label, functools.partial(case, device))

    write(f"\nSpeed on {device}\n")
    bandwidth = functools.cache(functools.partial(_bytes_per_us, device))
    attempt("measured bandwidth", lambda: f"{bandwidth() / 1e3:.0f} GB/s")
    for name in WORKLOADS:
        attempt(name, lambda: _time_product(name, device, bandwidth()))  # noqa: B023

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
