"""A stand-in for CUDA graphs on the CPU, which keeps their rules: a capture computes nothing and
may not read a value, and a replay repeats the ops on the same addresses."""

import contextlib

import torch
from fly_torch._integrations.generation import replay
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _addresses(values):
    return {it.untyped_storage().data_ptr() for it in tree_leaves(values) if torch.is_tensor(it)}


class _Graph(TorchDispatchMode):
    def __init__(self, replays):
        super().__init__()
        self.launches, self.replays, self.number = [], replays, len(replays)
        replays.append(0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        result, given = op(*args, **kwargs), _addresses((args, kwargs))
        new = {at: it for at, it in enumerate(tree_leaves(result)) if _addresses(it) - given}
        self.launches.append((op, args, kwargs, new))
        return result

    @contextlib.contextmanager
    def capture(self, **_):
        with self:
            yield
        for *_, new in self.launches:
            for each in new.values():
                each.fill_(torch.nan if each.is_floating_point() else 0)

    def replay(self):
        self.replays[self.number] += 1
        for op, args, kwargs, new in self.launches:
            results = tree_leaves(op(*args, **kwargs))
            for at, each in new.items():
                each.copy_(results[at])


def capture_on_cpu(monkeypatch):
    """Gives a list of how often each graph has been replayed."""
    replays = []
    monkeypatch.setattr(replay, "_has_graphs", lambda _: True)
    monkeypatch.setattr(replay, "_capture_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: _Graph(replays))
    monkeypatch.setattr(torch.cuda, "graph", _Graph.capture)
    return replays
