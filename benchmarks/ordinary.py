"""Graphs with integers that are no packed weights, against Inductor.

"taken" is the time with `strict`, which keeps every integer op in our kernels. It shows what
standing aside saves, and is what the costs of backend/Fusion/ChainCosts.cpp are set by."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from fly_torch import _C
from fly_torch._tools.timing import gpu_time, host_times
from report import Row, Tables, main, print_table
from torch import Tensor, bfloat16, float32, int8, int32, int64, uint8
from torch.profiler import ProfilerActivity, profile

TARGET = 1.05


class Input(NamedTuple):
    """None in the shape is the length, which depends on the device."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]
    below: int = 127

    def make(self, length: int, device: str) -> Tensor:
        shape = [size or length for size in self.shape]
        if self.dtype.is_floating_point:
            return torch.randn(shape, dtype=self.dtype, device=device)
        return torch.randint(self.below, shape, dtype=self.dtype, device=device)


def _attention_weights(scores: Tensor, lengths: Tensor) -> Tensor:
    is_padding = torch.arange(scores.shape[-1], device=scores.device) >= lengths[:, None]
    return scores.masked_fill(is_padding, -1e4).softmax(-1)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


BYTES, CODES = Input(uint8, (None, 4096)), Input(int8, (None, 4096))
SCALES, FLOATS = Input(float32, (None, 1)), Input(bfloat16, (None, 4096))
IDS, PIXELS = Input(int64, (None,), 4096), Input(uint8, (None, 1024, 3))
GRAPHS: dict[str, tuple[Callable[..., Tensor], list[Input]]] = {
    "pixels, gelu": (lambda a: F.gelu(a.float() / 255), [PIXELS]),
    "pixels, scaled": (lambda a, mean: a.float() * 0.25 - mean, [PIXELS, Input(float32, (3,))]),
    "pixels, planar": (lambda a: a.permute(2, 0, 1).contiguous().float(), [PIXELS]),
    "embedding, norm": (
        lambda ids, table: F.layer_norm(F.embedding(ids, table), (4096,)),
        [IDS, Input(bfloat16, (4096, 4096))],
    ),
    "embedding": (F.embedding, [IDS, Input(bfloat16, (4096, 4096))]),
    "masked softmax": (_attention_weights, [FLOATS, IDS]),
    "cross entropy": (lambda logits, ids: F.cross_entropy(logits.float(), ids), [FLOATS, IDS]),
    "argmax": (lambda x: x.argmax(-1) + 1, [Input(bfloat16, (16, 128256))]),
    "int8, silu": (lambda a, scales: F.silu(a.float() * scales).to(bfloat16), [CODES, SCALES]),
    "int8, scaled": (lambda a, scales: (a.float() * scales).to(bfloat16), [CODES, SCALES]),
    "transpose": (lambda a: (a & 15).t().contiguous().float(), [BYTES]),
    "transpose, rounded": (
        lambda a, scales: ((a.to(bfloat16) - 8) * scales).t().contiguous(),
        [CODES, Input(bfloat16, (None, 1))],
    ),
    "column sums": (lambda a: (a >> 4).sum(0), [BYTES]),
    "row sums": (lambda a: (a & 15).sum(1), [BYTES]),
    "pairs, exp": (
        lambda a, b: torch.exp((a[:, None] - b).abs() * -0.125).sum(1),
        [Input(int32, (None,)), Input(int32, (4096,))],
    ),
    "pairs, bits": (lambda a, b: ((a[:, None] ^ b) & 7).sum(1), [IDS, Input(int64, (4096,))]),
    "nibbles, tanh": (lambda a, scales: torch.tanh(_nibbles(a) * scales), [BYTES, SCALES]),
    "nibbles, column sums": (lambda a: _nibbles(a).sum(0), [BYTES]),
    "nibbles, transpose": (lambda a: _nibbles(a).t().contiguous(), [BYTES]),
}


def peak_bytes(work: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [each for each in profiler.profiler.kineto_results.events() if each.nbytes()]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))  # type: ignore[no-any-return]


def compare(function: Callable[..., Tensor], inputs: list[Input], device: str) -> Row:
    torch.compiler.reset()
    args = [each.make(512 if device == "cpu" else 8192, device) for each in inputs]
    settings: dict[str, dict[str, Any]] = {
        "Inductor": {},
        "fly": {"backend": "fly"},
        "taken": {"backend": "fly", "options": {"strict": True}},
    }
    works = {
        name: functools.partial(torch.compile(function, dynamic=False, **each), *args)
        for name, each in settings.items()
    }
    torch.testing.assert_close(works["fly"](), function(*args), rtol=0.02, atol=0.02)
    before = _C.launch_count()
    works["fly"]()
    launches = _C.launch_count() - before
    if device == "cpu":
        times = host_times(works, rounds=41, calls=1)
    else:
        times = {name: gpu_time([work] * 4) for name, work in works.items()}
    return {
        "Inductor us": times["Inductor"],
        "x time": times["fly"] / times["Inductor"],
        "x memory": peak_bytes(works["fly"]) / peak_bytes(works["Inductor"]),
        "launches": launches,
        "x taken": times["taken"] / times["Inductor"],
    }


def missed(_name: str, row: Row) -> list[str]:
    return [column for column in ("x time", "x memory") if row[column] > TARGET]


def measure(device: str, _options: object) -> Tables:
    title = f"{device}: ordinary graphs"
    rows = {name: compare(*graph, device) for name, graph in GRAPHS.items()}
    print_table(title, rows, missed)
    return {title: rows}


if __name__ == "__main__":
    main(argparse.ArgumentParser(description=__doc__), "ordinary", measure)
