"""Compiles the kernels for prompts of every length, so that no later one waits for them."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.packed import layout_of


def _rows_for(device: torch.device) -> list[int]:
    """A product has kernels for each power of two, up to a size whose kernels serve all larger
    ones. `tune` times these very sizes."""
    return [1 << power for power in range(10 if device.type == "cpu" else 12)]


def _kind_of(layer: PackedLinear) -> str:
    parts, format, _ = layer._operand()
    return repr((format, layer._mode, layout_of(*parts, layer.bias)))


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
        cases = [(layer, rows) for layer in distinct.values() for rows in _rows_for(layer._device)]
        for job in [pool.submit(run, *case) for case in cases]:
            job.result()
