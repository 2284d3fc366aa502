"""Products with 8-bit activations, the quantiser included: a user's own code beside Inductor, and
`activations=` beside Humming."""

import argparse
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import fly_torch
import peers
import torch
from decodes import CPU_SHAPE, GPU_SHAPE, total_bytes
from fly_torch._tools.timing import Work, device_time, rotation
from fly_torch._tools.workloads import fp8, make_narrow, w4a8, w8a8
from report import Row, Tables, main, print_table
from torch import Tensor

BATCHES = {"cuda": [32, 256, 4096], "cpu": [1, 32, 256]}
# For each candidate, a layer for each copy of the weights.
Layers = dict[str, Sequence[Callable[[Tensor], Tensor]]]


def _with_weights(function: Callable[..., Tensor], weights: Sequence[Tensor], x: Tensor) -> Tensor:
    return function(x, *weights)


def _own_code(layer: Callable[..., Tensor], n: int, k: int, device: str) -> Layers:
    make = partial(make_narrow, layer, n, k, device)
    copies = rotation(make, total_bytes(make()), device)
    compilers: dict[str, Any] = {
        "fly": {"backend": "fly", "options": {"strict": True}},
        "Inductor": {},
    }
    compiled = {name: torch.compile(layer, dynamic=False, **it) for name, it in compilers.items()}
    x = torch.randn(32, k, dtype=torch.bfloat16, device=device)
    exact = layer(x, *copies[0]).float()
    if not (compiled["fly"](x, *copies[0]) - exact).norm() < 2**-7 * exact.norm():
        raise SystemExit(f"{layer.__name__} is outside its error bound")
    return {
        name: [partial(_with_weights, it, each) for each in copies] for name, it in compiled.items()
    }


def _by_argument(mode: str, n: int, k: int, device: str) -> Layers:
    parts = torch.ops.fly.quantize(torch.randn(n, k, dtype=torch.bfloat16, device=device), "int4")
    copies = rotation(lambda: [each.clone() for each in parts], n * k // 2, device)
    layers: Layers = {
        name: [fly_torch.PackedLinear(each, "int4", activations=own) for each in copies]
        for name, own in (("fly", mode), ("16 bits", None))
    }
    if device == "cuda":
        with contextlib.suppress(ImportError):
            layers["Humming"] = rotation(partial(peers.humming, "int4", n, k, mode), n * k // 2)
    return layers


def _missed(device: str, label: str, row: Row) -> list[str]:
    name, rows = label.split()
    gain = 2 if device == "cuda" and name == "w4a8" and int(rows) <= 256 else 1
    peer = "Inductor" if "Inductor" in row else "Humming"
    return [f"{gain} x {peer}"] * (peer in row and gain * row["fly"] > row[peer])


@torch.inference_mode()
def measure(device: str, _options: Any) -> Tables:
    n, k = GPU_SHAPE if device == "cuda" else CPU_SHAPE
    cases = {each.__name__: _own_code(each, n, k, device) for each in (w8a8, w4a8, fp8)}
    cases |= {f"int4,{mode}": _by_argument(mode, n, k, device) for mode in ("int8", "fp8")}
    rows: dict[str, Row] = {}
    for m in BATCHES[device]:
        x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
        for case, candidates in cases.items():
            row = rows[f"{case} {m}"] = {}
            for name, layers in candidates.items():
                # A CPU's large products are not bound by memory, and some of torch's take seconds.
                used = layers[:1] if device == "cpu" and m > 1 else layers
                calls: list[Work] = [partial(each, x) for each in used]
                row[name] = device_time(calls, device)
    title = f"{device}: {n} x {k}, microseconds by layer and batch"
    print_table(title, rows, partial(_missed, device))
    return {title: rows}


if __name__ == "__main__":
    torch._dynamo.config.recompile_limit = 64
    main(argparse.ArgumentParser(description=__doc__), "narrow", measure)
