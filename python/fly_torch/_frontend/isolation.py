"""Lets a direct op's first call trace its format on the calling thread, as if on a new one."""

import contextlib
import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._dispatch.python import no_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._guards import compile_context, tracing
from torch.utils._python_dispatch import _disable_current_modes

from fly_torch import _C
from fly_torch._frontend.dispatch import never_traced

# FX patches globals while it traces.
_one_at_a_time = threading.RLock()
os.register_at_fork(
    before=_one_at_a_time.acquire,
    after_in_parent=_one_at_a_time.release,
    after_in_child=_one_at_a_time.release,
)


def _default_keys() -> Any:
    included = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)
    excluded = DispatchKeySet(DispatchKey.AutocastCPU).add(DispatchKey.AutocastCUDA)
    return torch._C._ForceDispatchKeyGuard(included, excluded)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    with _one_at_a_time, contextlib.ExitStack() as undo:
        while torch._C._len_torch_function_stack():
            undo.callback(torch.overrides._push_mode, torch.overrides._pop_mode())
        if torch.autograd._profiler_enabled():
            torch.autograd._enable_record_function(False)
            undo.callback(torch.autograd._enable_record_function, True)
        # With no GPU, fake tensors make torch 2.11 keep a pointer into this thread, which may end.
        if not _on_main_thread():
            guard = "_ensureCUDADeviceGuardSet"
            undo.callback(setattr, torch._C, guard, getattr(torch._C, guard))
            setattr(torch._C, guard, lambda: None)
        with (
            torch._C._EnableTorchFunction(),
            _disable_current_modes(),
            temporarily_clear_interpreter_stack(),
            no_python_dispatcher(),
            tracing(None),
            compile_context(None),
            torch.inference_mode(False),
            # So no saved-tensor hook is called.
            torch.no_grad(),
            _default_keys(),
        ):
            yield


def _import_whole(name: str) -> ModuleType:
    """Ctrl-C waits for the import: one that stops halfway through torch's compiler cannot be
    repeated."""
    if name in sys.modules or not _on_main_thread() or signal.getsignal(signal.SIGINT) is None:
        return importlib.import_module(name)
    pressed: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        return importlib.import_module(name)
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)


def plan_with(module: str) -> None:
    """Has the ops call the module's `plan`. It is slow to import, so that waits until they do."""

    @never_traced
    def plan(op: str, arguments: list[Any]) -> _C.Program:
        with isolated():
            planner: Callable[..., _C.Program] = _import_whole(module).plan
            return planner(op, arguments)

    _C.set_planner(plan)
