"""A step that runs none of the model's Python: a tape, and on a GPU a CUDA or HIP graph of it. It
serves one call of `generate`: by the next, weights may have moved or an adapter been switched."""

import functools
import threading
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils._pytree import tree_map_only

from fly_torch._integrations.generation.tapes import Recorder, Tape

# The first token may fill caches, and so differ from the next two.
_MOST_TAPES = 3
# To begin a capture is to wait for the whole device, which would spoil another.
_one_capture = threading.Lock()
# The module whose hooks stay behind after `output_hidden_states`, and then do nothing.
_COLLECTORS = "transformers.utils.output_capturing"

Work = Callable[[Recorder | None], Any]


def obstacle_in(model: nn.Module, routed: Container[nn.Module]) -> str | None:
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return "all modules have hooks"
    for name, module in model.named_modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        homes = {getattr(it, "__module__", "") for it in hooks} - {_COLLECTORS}
        if module is not model and homes:
            return f"{name} has hooks"
        if module is not model and "forward" in vars(module) and module not in routed:
            return f"the forward of {name} has been replaced"
    return None


@functools.cache
def _capture_stream(device: torch.device) -> Any:
    """cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


def _captured(tape: Tape, device: torch.device) -> Callable[[], Any]:
    """The tape must outlive this: it holds the tensors whose addresses the graph has."""
    graph = torch.cuda.CUDAGraph()
    # A failed capture would leave its own stream current.
    with (
        _one_capture,
        torch.cuda.stream(torch.cuda.current_stream(device)),
        torch.cuda.graph(graph, stream=_capture_stream(device), capture_error_mode="thread_local"),
    ):
        result = tape()

    def replay() -> Any:
        graph.replay()
        return tree_map_only(Tensor, torch.clone, result)

    return replay


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@dataclass
class Experience:
    """What one model's earlier steps have shown."""

    # The functions of each tape that two tokens in a row have given.
    proven: set[Any] = field(default_factory=set)
    capture_failure: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Experience, ()


class Replayer:
    """Does work that reads and writes the same tensors each time."""

    def __init__(self, device: torch.device, experience: Experience, obstacle: str | None) -> None:
        self._device, self._experience = device, experience
        self.obstacle = obstacle
        self._tape: Tape | None = None
        self._tapes = 0
        self._is_proven = False
        self.play: Callable[[], Any] | None = None

    def run(self, work: Work) -> Any:
        if self.obstacle:
            return work(None)
        if not (self._tape and self._is_proven):
            return self._record(work)
        self.play = self.play or self._fastest(self._tape)
        return self.play()

    def _record(self, work: Work) -> Any:
        # A graph's first call may time its kernels, and so waits for the device.
        recorder = Recorder(looks_inside=self._tapes > 0 and _has_graphs(self._device))
        tape, result = recorder.record(lambda: work(recorder))
        self._tapes += 1
        self.obstacle, proven = tape.obstacle, self._experience.proven
        if not tape.obstacle and self._tape and tape.repeats(self._tape):
            proven.add(tape.functions())
        self._tape, self._is_proven = tape, tape.functions() in proven
        if not self._is_proven and self._tapes == _MOST_TAPES:
            self.obstacle = self.obstacle or "its ops or their arguments change with each token"
        return result

    def _fastest(self, tape: Tape) -> Callable[[], Any]:
        if _has_graphs(self._device) and not self._experience.capture_failure:
            try:
                return _captured(tape, self._device)
            except RuntimeError as error:
                self._experience.capture_failure = str(error).splitlines()[0]
        return tape
