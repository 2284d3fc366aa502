"""Compiles the kernels for prompts of every length, so that no later one waits for them."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.packed import layout_of

# A product has a kernel for each power of two, up to the largest that is fused, and one beyond.
# `tune` times these very sizes.
_ROWS = [1 << power for power in range(10)]


def _kind_of(layer: PackedLinear) -> str:
    parts, format, _ = layer._operand()
    return repr((format, layout_of(*parts, layer.bias)))


def compile_for_prompts(blocks: Iterable[nn.Module], dtype: torch.dtype) -> None:
    distinct = {
        _kind_of(layer): layer
        for block in blocks
        for layer in block.modules()
        if isinstance(layer, PackedLinear) and len(layer._shape) == 2
    }

    @torch.no_grad()
    def run(layer: PackedLinear, rows: int) -> None:
        x = torch.zeros(1, rows, layer.in_features, dtype=dtype, device=layer._device)
        PackedLinear.forward(layer, x)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for job in [pool.submit(run, it, rows) for rows in _ROWS for it in distinct.values()]:
            job.result()
