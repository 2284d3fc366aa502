"""One layer of experts with random weights, routing included, beside its floor and its peers."""

import argparse
import functools
from typing import Any, NamedTuple

import fly_torch
import peers
import torch
import torch.nn.functional as F
from fly_torch._nn.experts import Experts, PackedExperts
from fly_torch._tools.timing import gpu_bytes_per_us, gpu_operations_per_us, gpu_time, host_times
from processes import alone, side_by_side
from report import Row, Tables, main, print_table
from torch import Tensor


class Shapes(NamedTuple):
    format: str
    experts: int
    chosen: int
    width: int
    hidden: int


LAYERS = {
    "gpt-oss-20b": Shapes("mxfp4", 32, 4, 2880, 2880),
    "Qwen3-30B-A3B": Shapes("int4", 128, 8, 2048, 768),
}
TOKENS = {"cuda": [1, 16, 64, 512, 2048], "cpu": [1, 16]}
# The share of the tokens that choose the first expert, on top of chance.
SKEWS = {"": 0.0, ", skewed": 0.9}
ROUTINGS = 8


class _Swiglu(Experts):
    def _apply_gate(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        return F.silu(gate) * up


def _matrices(shapes: Shapes) -> list[tuple[int, int]]:
    return [(2 * shapes.hidden, shapes.width), (shapes.width, shapes.hidden)]


def _layer(shapes: Shapes) -> Experts:
    has_bias = shapes.format == "mxfp4"
    layer = PackedExperts(alpha=1.702, limit=7.0) if has_bias else _Swiglu()
    for name, (n, k) in zip(("gate_up_proj", "down_proj"), _matrices(shapes), strict=True):
        one = torch.ops.fly.quantize(
            torch.randn(1, n, k, dtype=torch.bfloat16) / k**0.5, shapes.format
        )
        parts = [each.repeat_interleave(shapes.experts, 0) for each in one]
        bias = torch.randn(shapes.experts, n, dtype=torch.bfloat16) if has_bias else None
        layer.add_module(name, fly_torch.PackedLinear(parts, shapes.format, bias))
    return layer


def _routing(shapes: Shapes, tokens: int, skew: float) -> Tensor:
    scores = torch.rand(tokens, shapes.experts)
    scores[:, 0] += torch.rand(tokens) < skew
    return scores.topk(shapes.chosen).indices


def _floor(shapes: Shapes, layer: Experts, routings: list[Tensor]) -> float:
    stored = sum(each.nbytes for each in layer.state_dict().values()) / shapes.experts
    used = sum(len(each.unique()) for each in routings) / len(routings)
    operations = 2 * routings[0].numel() * sum(n * k for n, k in _matrices(shapes))
    return max(used * stored / gpu_bytes_per_us(), operations / gpu_operations_per_us())


def _in_plain_torch(shapes: Shapes, layer: Any, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    def project(packed: Any, rows: Tensor) -> Tensor:
        weights = fly_torch._formats.decode(shapes.format, [it[ids] for it in packed.parts], None)
        result: Tensor = (weights.to(x.dtype) @ rows[..., None])[..., 0]
        return result if packed.bias is None else result + packed.bias[ids]

    hidden = layer._apply_gate(project(layer.gate_up_proj, x[:, None]))
    return (project(layer.down_proj, hidden) * shares[..., None]).sum(-2)


@torch.inference_mode()
def measure_tokens(device: str, name: str, tokens: int) -> dict[str, Row]:
    shapes, rows = LAYERS[name], {}
    with torch.device(device):
        layer = _layer(shapes)
        x, shares = (
            torch.randn(tokens, it, dtype=torch.bfloat16) for it in (shapes.width, shapes.chosen)
        )
        routings = {
            label: [_routing(shapes, tokens, skew) for _ in range(ROUTINGS)]
            for label, skew in SKEWS.items()
        }
    layers: dict[str, Any] = {
        "fly": torch.compile(layer, backend="fly", dynamic=False),
        "eager": layer,
    }
    if device == "cpu":
        layers["Inductor"] = torch.compile(
            functools.partial(_in_plain_torch, shapes, layer), dynamic=False
        )
    calls: dict[str, Any] = {
        label: {
            it: [functools.partial(run, x, ids, shares) for ids in chosen]
            for it, run in layers.items()
        }
        for label, chosen in routings.items()
    }
    if device == "cuda" and (
        humming := peers.humming_experts(shapes.format, shapes.experts, _matrices(shapes))
    ):
        for label, chosen in routings.items():
            calls[label]["Humming"] = [humming(ids) for ids in chosen]
    for candidates in calls[""].values():
        candidates[0]()
    with alone():
        for label, candidates in calls.items() if device == "cuda" else ():
            row = {"floor": _floor(shapes, layer, routings[label])}
            rows[f"{tokens}{label}"] = row | {it: gpu_time(each) for it, each in candidates.items()}
        if device == "cpu":
            rows[str(tokens)] = host_times({it: each[0] for it, each in calls[""].items()}, 3, 1)
    return rows


def missed(label: str, row: Row) -> list[str]:
    limits = {peer: row.get(peer) for peer in ("Humming", "Inductor")}
    if "floor" in row and 16 <= int(label.split(",")[0]) <= 64:
        limits["1.3 x floor"] = 1.3 * row["floor"]
    return [target for target, limit in limits.items() if limit and row["fly"] > limit]


def measure(device: str, options: Any) -> Tables:
    cases = [(device, name, tokens) for name in options.layers for tokens in TOKENS[device]]
    batches = [cases] if device == "cuda" else [[each] for each in cases]
    measured = [rows for batch in batches for rows in side_by_side(measure_tokens, batch)]
    tables: Tables = {}
    for (_, name, _), rows in zip(cases, measured, strict=True):
        tables.setdefault(f"{device}: experts of {name}, microseconds by tokens", {}).update(rows)
    for title, rows in tables.items():
        print_table(title, rows, missed)
    return tables


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    main(parser, "experts", measure)
