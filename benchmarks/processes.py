"""Fresh processes, for figures that an earlier case would spoil: compile times and peak memory."""

import concurrent.futures
import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")
_shared: list[Any] = []


def _share(barrier: Any, lock: Any) -> None:
    _shared[:] = barrier, lock


def _run(function: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    try:
        return function(*arguments)
    except BaseException:
        # The others would wait for this one for ever.
        _shared[0].abort()
        raise


def side_by_side(function: Callable[..., Result], cases: Sequence[Sequence[Any]]) -> list[Result]:
    """Calls the function once with each case's arguments."""
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(cases)), context.Lock()
    with concurrent.futures.ProcessPoolExecutor(len(cases), context, _share, shared) as pool:
        futures = [pool.submit(_run, function, arguments) for arguments in cases]
        for future in concurrent.futures.as_completed(futures):
            future.result()
        return [future.result() for future in futures]


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """The cases take turns at this block, and do nothing else meanwhile."""
    barrier, lock = _shared
    barrier.wait()
    with lock:
        yield
    barrier.wait()
