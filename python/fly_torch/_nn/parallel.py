"""Tensor parallelism for packed layers: styles for `torch.distributed`'s `parallelize_module`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, parallel

from fly_torch._formats import find_format
from fly_torch._formats.format import Share
from fly_torch._nn.layers import PackedLinear
from fly_torch._ops.activations import MODES


def _keep_share(layer: PackedLinear, dim: int, mesh: DeviceMesh) -> None:
    """Each rank has the whole layer at first, and moves only its share to the mesh's device."""
    share = Share(layer._shape, dim, mesh.get_local_rank(), mesh.size())
    try:
        if layer._shape[dim] % share.count:
            raise ValueError("the size is no multiple of theirs")
        parts = [part.clone() for part in find_format(layer.format).shard(layer.parts, share)]
        wanted = layer._decode_parts().chunk(share.count, dim)[share.index]
        # A user's format does not say how its parts lie, so the decode is the judge.
        actual = torch.ops.fly.dequantize(parts, layer.format, wanted.dtype, wanted.shape)
        if not ((actual == wanted) | actual.isnan() & wanted.isnan()).all():
            raise ValueError("the pieces of its parts decode to other values")
    except (ValueError, RuntimeError) as error:
        what = f"the {('rows', 'columns')[dim]} of {layer}"
        raise ValueError(f"cannot share {what} among {share.count} ranks: {error}") from None
    order = layer.order if layer.order is None or dim == 0 else share.of(layer.order, 0).clone()
    layer._hold(parts, wanted.shape, order)
    layer.to(mesh.device_type)


def _steps_need_other_columns(layer: PackedLinear) -> bool:
    """Of a layer that has only a share of its columns."""
    if layer._mode is None:
        return False
    span = MODES[layer._mode].span
    return span != 1 and (span is None or layer.order is not None or layer.in_features % span > 0)


def _attach(style: Any, layer: PackedLinear, dim: int, mesh: DeviceMesh) -> PackedLinear:
    depth = None if layer.order is None else layer.in_features
    _keep_share(layer, dim, mesh)
    bias = layer.bias
    if bias is not None and dim == 0:
        piece = bias.detach().chunk(mesh.size())[mesh.get_local_rank()]
        layer.bias = nn.Parameter(piece.clone(), bias.requires_grad)
    # A rank's share of reordered columns may be any of the inputs.
    rounds_first = dim == 1 and _steps_need_other_columns(layer)
    needs_all = dim == 0 or layer.order is not None or rounds_first
    wanted_input = Replicate() if needs_all else Shard(-1)
    own_output = Shard(-1) if dim == 0 else Partial()

    def forward(x: Tensor) -> Tensor:
        spread = style._prepare_input_fn(style.input_layouts, (wanted_input,), layer, (x,), mesh)
        local = spread.to_local(grad_placements=[Partial()] if needs_all else None)
        if rounds_first:
            local = layer._rounded(local)
            local = local if depth else local.chunk(mesh.size(), -1)[mesh.get_local_rank()]
        product = layer._multiply(local, layer.bias if dim == 0 else None, depth, rounds_first)
        result: Any = DTensor.from_local(product, mesh, [own_output], run_check=False)
        if dim == 1 and layer.bias is not None:
            # It is added once, after the ranks' products have been summed.
            whole = DTensor.from_local(layer.bias.to(x.dtype), mesh, [Replicate()], run_check=False)
            result = result.redistribute(placements=style.output_layouts) + whole
        output: Tensor = style._prepare_output_fn(
            style.output_layouts, style.use_local_output, layer, result, mesh
        )
        return output

    layer.forward = forward  # type: ignore[method-assign]
    return layer


class ColwiseParallel(parallel.ColwiseParallel):
    """Torch's own, which also takes a packed layer: each rank gets some of the outputs."""

    __module__ = "fly_torch._parallel"

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, PackedLinear):
            return _attach(self, module, 0, device_mesh)
        return super()._apply(module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """Torch's own, which also takes a packed layer: each rank gets some of the inputs."""

    __module__ = "fly_torch._parallel"

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, PackedLinear):
            return _attach(self, module, 1, device_mesh)
        return super()._apply(module, device_mesh)
