"""A step as a CUDA or HIP graph. No Python runs when it is replayed, so a graph serves one call of
`generate`: by the next, weights may have moved or an adapter may have been switched."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def obstacle_in(model: nn.Module) -> str | None:
    for name, module in model.named_modules():
        if module is not model and (module._forward_hooks or module._forward_pre_hooks):
            return f"{name} has hooks, which a recorded graph would not call"
        if any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope")):
            return f"{name} reads the positions on the host"
    return None


class Replay:
    """`work` reads and writes the same memory each time."""

    def __init__(self, work: Callable[[], Any], device: torch.device) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # A failed capture would leave its own stream current.
        with (
            torch.cuda.stream(torch.cuda.current_stream(device)),
            torch.cuda.graph(
                self._graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"
            ),
        ):
            self._result = work()

    def __call__(self) -> Any:
        """The next call overwrites the result."""
        self._graph.replay()
        return self._result
