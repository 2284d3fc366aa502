"""One layer of experts with gpt-oss-20b's shapes and random MXFP4 weights, on a GPU."""

import argparse
import functools
from typing import Any

import fly_torch
import torch
from fly_torch._nn.experts import PackedExperts
from fly_torch._tools.timing import gpu_time
from report import Row, Tables, main, print_table
from torch import Tensor

EXPERTS, CHOSEN, WIDTH = 32, 4, 2880
TOKENS = [1, 4, 16, 64, 512, 2048]
ROUTINGS = 8


def dense_products(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The best case: the rows are sorted and evenly spread, and there is no gate."""
    return torch.bmm(torch.bmm(x, first.mT)[..., :WIDTH], second.mT)


def measure_row(layer: PackedExperts, dense: list[Tensor], tokens: int) -> Row:
    x, shares = (torch.randn(tokens, size, dtype=torch.bfloat16) for size in (WIDTH, CHOSEN))
    routings = [torch.rand(tokens, EXPERTS).topk(CHOSEN).indices for _ in range(ROUTINGS)]
    used = min(tokens * CHOSEN, EXPERTS)
    spread = x.repeat(CHOSEN, 1).view(used, -1, WIDTH)
    pieces = zip(*(each.split(used) for each in dense), strict=True)
    return {
        "fly": gpu_time([functools.partial(layer, x, ids, shares) for ids in routings]),
        "bf16": gpu_time([functools.partial(dense_products, spread, *each) for each in pieces], 8),
    }


@torch.inference_mode()
def measure(device: str, _options: Any) -> Tables:
    if device != "cuda":
        return {}
    with torch.device(device):
        layer = PackedExperts(alpha=1.702, limit=7.0)
        dense = [torch.randn(EXPERTS, n, WIDTH, dtype=torch.bfloat16) for n in (2 * WIDTH, WIDTH)]
        for name, weight in zip(("gate_up_proj", "down_proj"), dense, strict=True):
            parts = torch.ops.fly.quantize(weight, "mxfp4")
            layer.add_module(name, fly_torch.PackedLinear(parts, "mxfp4"))
        rows = {str(tokens): measure_row(layer, dense, tokens) for tokens in TOKENS}
    title = "cuda: a layer of experts, microseconds by tokens"
    print_table(title, rows, lambda *_: [])
    return {title: rows}


if __name__ == "__main__":
    main(argparse.ArgumentParser(description=__doc__), "experts", measure)
