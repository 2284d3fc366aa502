"""Timers. Candidates take turns, so that a drift in the machine's speed hits all alike."""

import ctypes
import functools
import math
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch

Work = Callable[[], object]
Copy = TypeVar("Copy")

_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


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


def device_time(calls: Sequence[Work], device: str) -> float:
    """The microseconds of one of some like calls."""
    if device != "cpu":
        return gpu_time(calls)
    return host_times({"all": lambda: [call() for call in calls]}, 3, 1)["all"] / len(calls)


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


@functools.cache
def last_level_cache(device: str = "cuda") -> int:
    """In bytes. HIP tells only of the second level; AMD's driver lists those beyond it, in KiB."""
    if device == "cpu":
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max((int(each.read_text().strip("K\n")) << 10 for each in sizes), default=0)
    listed = "".join(each.read_text() for each in _AMD_NODES.glob("*/caches/*/properties"))
    beyond = [int(size) << 10 for size in re.findall(r"^size (\d+)$", listed, re.MULTILINE)]
    return max([int(torch.cuda.get_device_properties(device).L2_cache_size), *beyond])


def rotation(make: Callable[[], Copy], size: int, device: str = "cuda") -> list[Copy]:
    """Enough copies of `size` bytes that none is still in the device's caches at its turn."""
    total = max(250e6, 3 * last_level_cache(device))
    return [make() for _ in range(math.ceil(total / size))]
