"""Packed experts."""

import functools

import fly_torch
import pytest
import torch
from fly_torch._nn.experts import PackedExperts
from support.targets import DEVICES, launches_during


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_experts_group_their_rows_inside_one_graph(device):
    layer = PackedExperts(1.7, 7).to(device)
    for name, rows in (("gate_up_proj", 128), ("down_proj", 64)):
        parts = torch.ops.fly.quantize(torch.randn(5, rows, 64, device=device) / 8, "mxfp4")
        layer.add_module(name, fly_torch.PackedLinear(parts, "mxfp4"))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    x, shares = torch.randn(47, 64, device=device), torch.rand(47, 2, device=device)
    # Spread evenly; all on one expert; and with much padding.
    worst = torch.tensor([1, 17, 17, 33, 26])
    for ids in (torch.arange(94) % 5, torch.full([94], 4), torch.repeat_interleave(worst)):
        ids = ids.view(47, 2).to(device)
        singly = [layer(*(each[row, None] for each in (x, ids, shares))) for row in range(47)]
        torch.testing.assert_close(compiled(x, ids, shares), torch.cat(singly))
        assert launches_during(functools.partial(compiled, x, ids, shares), "moe_linear")[1] == 2
