"""gpt-oss's experts, on packed weights."""

import torch
from torch import Tensor, nn

from fly_torch._layers import PackedLinear

# With more rows than this for each expert, it pays to read each expert once.
_ROWS_FOR_GROUPING = 4


class PackedExperts(nn.Module):
    gate_up_proj: PackedLinear
    down_proj: PackedLinear

    def __init__(self, alpha: float, limit: float) -> None:
        super().__init__()
        self.alpha, self.limit = alpha, limit

    def _gate(self, both: Tensor) -> Tensor:
        gate = both[..., ::2].clamp(max=self.limit)
        up = both[..., 1::2].clamp(-self.limit, self.limit)
        return (up + 1) * (gate * torch.sigmoid(gate * self.alpha))

    def forward(self, x: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        may_wait = not torch.compiler.is_compiling() and not (
            x.is_cuda and torch.cuda.is_current_stream_capturing()
        )
        if may_wait and router_indices.numel() > _ROWS_FOR_GROUPING * self.down_proj._shape[0]:
            results = self._by_expert(x, router_indices)
        else:
            hidden = self._gate(_gathered(self.gate_up_proj, x, router_indices))
            results = _gathered(self.down_proj, hidden, router_indices)
        return (results * routing_weights[..., None]).sum(-2).to(x.dtype)

    def _by_expert(self, x: Tensor, ids: Tensor) -> Tensor:
        """Waits once for the device, to learn how many rows each expert has."""
        order = ids.flatten().argsort(stable=True)
        groups = x[order // ids.shape[-1]].split(torch.bincount(ids.flatten()).tolist())
        results = [
            _of_expert(self.down_proj, self._gate(_of_expert(self.gate_up_proj, rows, each)), each)
            for each, rows in enumerate(groups)
            if len(rows)
        ]
        return torch.cat(results)[order.argsort()].view(*ids.shape, -1)


def _gathered(layer: PackedLinear, x: Tensor, ids: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    result: Tensor = torch.ops.fly.moe_linear(x, layer.parts, layer.format, ids, bias)
    return result


def _of_expert(layer: PackedLinear, x: Tensor, expert: int) -> Tensor:
    bias = None if layer.bias is None else layer.bias[expert].to(x.dtype)
    result: Tensor = torch.ops.fly.linear(
        x, [each[expert] for each in layer.parts], layer.format, bias
    )
    return result
