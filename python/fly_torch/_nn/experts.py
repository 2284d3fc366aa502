"""gpt-oss's experts, on packed weights."""

import torch
from torch import Tensor, nn

from fly_torch._nn.layers import PackedLinear

# The rows that share one reading of an expert. Every product is still fused at the largest.
_TILE_ROWS = (64, 16, 4)


class PackedExperts(nn.Module):
    __module__ = "fly_torch._checkpoints.experts"

    gate_up_proj: PackedLinear
    down_proj: PackedLinear

    def __init__(self, alpha: float, limit: float) -> None:
        super().__init__()
        self.alpha, self.limit = alpha, limit

    def _gate(self, both: Tensor) -> Tensor:
        gate = both[..., ::2].clamp(max=self.limit)
        up = both[..., 1::2].clamp(-self.limit, self.limit)
        return (up + 1) * (gate * torch.sigmoid(gate * self.alpha))

    def _apply_experts(self, x: Tensor, ids: Tensor) -> Tensor:
        return _gathered(self.down_proj, self._gate(_gathered(self.gate_up_proj, x, ids)), ids)

    def forward(self, x: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        experts = self.down_proj._shape[0]
        for height in _TILE_ROWS:
            if router_indices.numel() >= height * experts:
                tokens, ids, places = _tiles(router_indices, experts, height)
                results = self._apply_experts(x[tokens], ids).flatten(0, 1)[places]
                break
        else:
            results = self._apply_experts(x, router_indices)
        return (results * routing_weights[..., None]).sum(-2).to(x.dtype)


def _tiles(chosen: Tensor, experts: int, height: int) -> tuple[Tensor, Tensor, Tensor]:
    """Lays the tokens out in tiles of one expert each: the tokens, each tile's expert, and where
    each choice went. No size depends on the data, so nothing waits for the device."""
    count, device = chosen.numel(), chosen.device
    ids, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(experts + 1, device=device))
    tiles = (starts.diff() + height - 1) // height
    padding = (tiles.cumsum(0) - tiles) * height - starts[:-1]
    places = torch.arange(count, device=device) + padding[ids]
    # Rows that no choice fills compute on the first token, and are never read.
    most = (count + experts * (height - 1)) // height
    tokens = order.new_zeros(most * height).scatter(0, places, order // chosen.shape[-1])
    return (
        tokens.view(most, height),
        ids.new_zeros(most).scatter(0, places // height, ids),
        torch.empty_like(order).scatter(0, order, places).view(chosen.shape),
    )


def _gathered(layer: PackedLinear, x: Tensor, ids: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    result: Tensor = torch.ops.fly.moe_linear(x, layer.parts, layer.format, ids, bias)
    return result
