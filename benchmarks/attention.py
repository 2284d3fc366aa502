"""One new token over a 4-bit cache, by hand and through SDPA, beside SDPA over a bfloat16 cache."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from fly_torch._tools.timing import device_time, gpu_bytes_per_us, rotation
from processes import alone, side_by_side
from report import Row, Tables, main, print_table
from torch import Tensor

GROUPS, QUERIES, DEPTH = 8, 4, 128
# The batch and the length.
SIZES = {"cuda": [(1, 32768), (16, 8192), (1, 768), (16, 768)], "cpu": [(1, 256), (1, 4096)]}
OVER_FLOOR, OVER_DENSE = {"16 x 8192": 1.4}, {"1 x 32768": 1 / 2.5}


def _decoded(packed: Tensor, scales: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return (codes.to(torch.int8) - 8).to(scales.dtype) * scales


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q.flatten(1, 2)[:, :, None], k, v, enable_gqa=True)


def by_sdpa(q: Tensor, *parts: Tensor) -> Tensor:
    return dense(q, _decoded(*parts[:2]), _decoded(*parts[2:]))


def by_hand(q: Tensor, *parts: Tensor) -> Tensor:
    scores: Tensor = q @ _decoded(*parts[:2]).mT * DEPTH**-0.5
    return scores.softmax(-1) @ _decoded(*parts[2:])


def _cache(batch: int, length: int, device: str) -> list[Tensor]:
    shape = 2, batch, GROUPS, length
    codes = torch.randint(256, (*shape, DEPTH // 2), dtype=torch.uint8, device=device)
    scales = (torch.rand(*shape, 1, device=device) / 8 + 0.1).bfloat16()
    return [each.clone() for pair in zip(codes, scales, strict=True) for each in pair]


@torch.inference_mode()
def measure_size(device: str, batch: int, length: int) -> Row:
    q = torch.randn(batch, GROUPS, QUERIES, DEPTH, dtype=torch.bfloat16, device=device)
    make = functools.partial(_cache, batch, length, device)
    size = sum(each.nbytes for each in make())
    packed = rotation(make, size, device)[: 64 if device == "cuda" else 4]
    plain = [[_decoded(*each[:2]), _decoded(*each[2:])] for each in packed]
    ours = functools.partial(torch.compile, backend="fly", dynamic=False, options={"strict": True})
    candidates: dict[str, tuple[Callable[..., Tensor], Any]] = {
        "by hand": (ours(by_hand), packed),
        "by SDPA": (ours(by_sdpa), packed),
        "fly, bf16": (ours(dense), plain),
        "torch, bf16": (dense, plain),
    }
    if device == "cpu":
        candidates["Inductor"] = torch.compile(by_hand, dynamic=False), packed
    exact = dense(q.float(), *(each.float() for each in plain[0])).flatten()
    for name, (function, caches) in candidates.items():
        if not (function(q, *caches[0]).flatten() - exact).norm() < 2**-5 * exact.norm():
            raise SystemExit(f"attention {name} is wrong at {batch} x {length}")
    with alone():
        row = {"floor": size / gpu_bytes_per_us()} if device == "cuda" else {}
        for name, (function, caches) in candidates.items():
            row[name] = device_time([functools.partial(function, q, *it) for it in caches], device)
    return row


def missed(label: str, row: Row) -> list[str]:
    limits = {"Inductor": row.get("Inductor")}
    if label in OVER_FLOOR:
        limits[f"{OVER_FLOOR[label]} x floor"] = OVER_FLOOR[label] * row["floor"]
    if label in OVER_DENSE:
        limits[f"{OVER_DENSE[label]} x bf16"] = OVER_DENSE[label] * row["torch, bf16"]
    slower = max(row["by hand"], row["by SDPA"])
    return [target for target, limit in limits.items() if limit and slower > limit]


def measure(device: str, _options: Any) -> Tables:
    cases = [(device, *each) for each in SIZES[device]]
    batches = [cases] if device == "cuda" else [[each] for each in cases]
    measured = [row for batch in batches for row in side_by_side(measure_size, batch)]
    rows = {f"{b} x {n}": row for (_, b, n), row in zip(cases, measured, strict=True)}
    title = f"{device}: attention, microseconds by batch and length"
    print_table(title, rows, missed)
    return {title: rows}


if __name__ == "__main__":
    main(argparse.ArgumentParser(description=__doc__), "attention", measure)
