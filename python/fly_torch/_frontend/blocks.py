"""Compiles the `forward` of modules so that like ones share the result."""

import contextlib
import itertools
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fly_torch._frontend.backend import backend

# Kinds of layer, formats, adapters and batches of one or more all multiply.
_MAX_VARIANTS = 128
_serials = itertools.count()

# Takes a compiled graph and its arguments, and calls it.
RunGraph = Callable[[Callable[..., Any], tuple[Any, ...]], Any]
_run_graph: ContextVar[RunGraph | None] = ContextVar("run_graph", default=None)


class UntraceableError(Exception):
    """Nothing of the block has run."""


def _forward(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(block).forward(block, *args, **kwargs)


def _compile_block(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    graph = backend(module, example_inputs)

    def call(*args: Any) -> Any:
        run_graph = _run_graph.get()
        return run_graph(graph, args) if run_graph else graph(*args)

    return call


def let_vary(tensor: torch.Tensor, *dims: int) -> None:
    """Other sizes of these dimensions will compile nothing, unless they are 1."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def compile_module(module: nn.Module) -> None:
    module.compile(backend=backend)


class BlockCompiler:
    """For the blocks of one model, each as a whole graph."""

    def __init__(self) -> None:
        # Dynamo keeps graphs by code object, and the sizes that it has seen vary by name.
        code = _forward.__code__.replace(co_name=f"block_{next(_serials)}")
        function = types.FunctionType(code, globals())
        self._compiled: Callable[..., Any] = torch.compile(
            function, backend=_compile_block, fullgraph=True
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCompiler, ()

    @staticmethod
    def settings() -> contextlib.AbstractContextManager[Any]:
        """To be in force around `run`."""
        patch: contextlib.AbstractContextManager[Any] = torch._dynamo.config.patch(
            recompile_limit=_MAX_VARIANTS, skip_nnmodule_hook_guards=False
        )
        return patch

    def run(
        self,
        block: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run_graph: RunGraph | None = None,
    ) -> Any:
        errors, token = torch._dynamo.exc, _run_graph.set(run_graph)
        try:
            return self._compiled(block, args, kwargs)
        except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
            raise UntraceableError(str(error).strip().splitlines()[0]) from error
        finally:
            _run_graph.reset(token)
