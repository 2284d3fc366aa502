"""One thread for all planning. It has none of a caller's modes, dispatch keys or hooks.

It never ends: torch 2.11 keeps a pointer into the first thread that made fake tensors.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")
_Jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]


def _serve(jobs: _Jobs) -> None:
    while True:
        work, future = jobs.get()
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


@functools.cache
def _jobs() -> _Jobs:
    """Made at import, so that no two callers race, and again in a forked child."""
    jobs = _Jobs()
    threading.Thread(target=_serve, args=(jobs,), name="fly-torch planner", daemon=True).start()
    return jobs


def on_own_thread(work: Callable[[], Result]) -> Result:
    future: Future[Result] = Future()
    _jobs().put((work, future))
    return future.result()


_jobs()
os.register_at_fork(after_in_child=_jobs.cache_clear)
