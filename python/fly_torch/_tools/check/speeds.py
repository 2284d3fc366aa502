"""Times of products, beside the memory's measured speed and the vendor's dense product."""

import functools

import torch
import torch.nn.functional as F

from fly_torch._frontend.calls import Call
from fly_torch._tools import timing
from fly_torch._tools.check.values import linear_of, run_alone
from fly_torch._tools.workloads import WORKLOADS


def _shape(device: str) -> tuple[int, int]:
    return (4096, 4096) if device == "cpu" else (14336, 4096)


def batches(device: str) -> list[int]:
    return [1] if device == "cpu" else [1, 16, 64]


@functools.cache
def bytes_per_us(device: str) -> float:
    if device != "cpu":
        return timing.gpu_bytes_per_us()
    source, destination = torch.ones(1 << 25), torch.ones(1 << 25)
    copy = functools.partial(torch.neg, source, out=destination)
    return 2 * source.nbytes / timing.device_time([copy], device)


def describe_memory(device: str) -> str:
    cache = timing.last_level_cache(device) >> 20
    return f"{bytes_per_us(device) / 1e3:.0f} GB/s, behind a cache of {cache} MiB"


def choose_vendor(device: str) -> str:
    """Gives the library's name. On a chip that hipBLASLt lacks, torch keeps to hipBLAS."""
    if device == "cpu":
        return "torch"
    if not torch.version.hip:
        return "cuBLAS"
    chosen = torch.backends.cuda.preferred_blas_library("hipblaslt")
    return "hipBLASLt" if chosen == torch._C._BlasBackend.Cublaslt else "hipBLAS"


def _describe(took: float, size: int, device: str) -> str:
    n, k = _shape(device)
    return f"{n} x {k}: {took:.1f} us, {size / took / bytes_per_us(device):.0%} of the bandwidth"


def time_dense(batch: int, device: str) -> str:
    n, k = _shape(device)
    x, weight = (torch.randn(rows, k, device=device).bfloat16() for rows in (batch, n))
    copies = timing.rotation(
        lambda: functools.partial(F.linear, x, weight.clone()), weight.nbytes, device
    )
    return _describe(timing.device_time(copies, device), weight.nbytes, device)


def time_product(name: str, batch: int, device: str) -> str:
    n, k = _shape(device)
    parts = WORKLOADS[name].make(n, k, device)
    size = sum(part.nbytes for part in parts)
    _, call = run_alone(linear_of(name), torch.randn(batch, k, device=device).bfloat16(), *parts)

    def on_a_copy() -> timing.Work:
        copy = Call(call.description, [each.clone() for each in call.tensors], call.numbers)
        op, args = copy.pack()
        return functools.partial(op, *args)

    copies = timing.rotation(on_a_copy, size, device)
    return _describe(timing.device_time(copies, device), size, device)
