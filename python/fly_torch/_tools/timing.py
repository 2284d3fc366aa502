"""Timers. Candidates take turns, so that a drift in the machine's speed hits all alike."""

import ctypes
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

Work = Callable[[], object]
Copy = TypeVar("Copy")


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks, so that a fresh output costs no page faults."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def host_times(candidates: Mapping[str, Work], rounds: int, calls: int) -> dict[str, float]:
    """The median over rounds of the microseconds that a call takes."""
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, work in candidates.items():
            work()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}


def gpu_time(calls: Sequence[Work], least: int = 1, replays: int = 7) -> float:
    """The median microseconds of one call, from replays of a graph of them all. Each call keeps its
    own output, so that no output is still in the cache when it is next written."""
    for call in calls:
        call()
    # Starting a graph takes microseconds, which a few calls would not hide.
    calls = [*calls] * math.ceil(least / len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [call() for call in calls]
    times: list[float] = []
    for _ in range(replays + 1):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(outputs))
    return statistics.median(times[1:])


@functools.cache
def gpu_bytes_per_us() -> float:
    """Of a kernel: in a graph, `copy_` does not reach the memory's speed."""
    source = torch.randn(1 << 28, device="cuda")
    destination = torch.empty_like(source)
    return 2 * source.nbytes / gpu_time([lambda: torch.neg(source, out=destination)] * 4)


@functools.cache
def gpu_operations_per_us() -> float:
    size = 8192
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device="cuda")
    return 2 * size**3 / gpu_time([lambda: matrix @ matrix] * 2)


def rotation(make: Callable[[], Copy], size: int) -> list[Copy]:
    """Enough copies of `size` bytes that none is still in a GPU's cache at its turn."""
    return [make() for _ in range(math.ceil(250e6 / size))]
