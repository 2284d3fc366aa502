"""Gives back the pages of mapped tensors that have been copied, so that memory does not double."""

import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _mappings(files: Iterable[str]) -> Iterator[range]:
    wanted = {os.fsencode(Path(each).resolve()) for each in files}
    for line in Path("/proc/self/maps").read_bytes().splitlines() if wanted else ():
        addresses, *_, path = line.split(maxsplit=5)
        if path in wanted:
            yield range(*(int(each, 16) for each in addresses.split(b"-")))


def release(tensors: Iterable[Tensor], files: Iterable[str]) -> None:
    """Those that lie in the files read as the files again, and cost nothing until they are read."""
    runs: list[list[int]] = []
    for start, size in sorted(
        (each.data_ptr(), each.nbytes) for each in tensors if each.is_cpu and each.is_contiguous()
    ):
        if runs and start <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], start + size)
        else:
            runs.append([start, start + size])
    for mapping in _mappings(files):
        for start, end in runs:
            first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            if first < last and first in mapping and last - 1 in mapping:
                _madvise(first, last - first, mmap.MADV_DONTNEED)
