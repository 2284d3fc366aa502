"""Packed layers, and `quantize_`."""

import collections
import fnmatch
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from fly_torch._formats.format import describe
from fly_torch._nn.packed import Packed
from fly_torch._ops.checks import CHECKS

Model = TypeVar("Model", bound=nn.Module)


def _may_be_differentiated() -> bool:
    """A traced graph outlives the mode that it was traced in."""
    return (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or is_in_torch_dispatch_mode()
        or torch.jit.is_tracing()
    )


class PackedLinear(Packed):
    """`nn.Linear` with a packed weight. The arguments are those of `torch.ops.fly.linear`. With an
    `order`, column j of the parts is column `order[j]` of the weight."""

    __module__ = "fly_torch._layers"

    def __init__(
        self,
        parts: Sequence[Tensor],
        format: str,
        bias: Tensor | None = None,
        shape: Sequence[int] | None = None,
        order: Tensor | None = None,
    ) -> None:
        super().__init__(parts, format, shape, order)
        if bias is not None and list(bias.shape) != self._shape[:-1]:
            raise ValueError(f"expected a bias of {self._shape[:-1]}, but got {list(bias.shape)}")
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias)

    @property
    def in_features(self) -> int:
        return self._shape[-1]

    @property
    def out_features(self) -> int:
        return self._shape[-2]

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(self._in_order(x, self.in_features), self.bias)

    def _in_order(self, x: Tensor, depth: int) -> Tensor:
        if self.order is None:
            return x
        if x.shape[-1:] != (depth,):
            raise RuntimeError(f"expected x to have {depth} columns, but got {describe(x)}")
        # Inductor 2.11 gets the batched gradient of `index_select` wrong. Eagerly it is the faster.
        return (
            x[..., self.order] if torch.compiler.is_compiling() else x.index_select(-1, self.order)
        )

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        device = x.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            x = x.to(torch.get_autocast_dtype(device))
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.to(x.dtype)
        op = torch.ops.fly.linear if _may_be_differentiated() else torch.ops.fly._forward_linear
        result: Tensor = op.default(x, self.parts, self.format, bias, self._shape)
        return result


class PackedEmbedding(Packed):
    """Of a format whose rows decode by themselves."""

    __module__ = "fly_torch._layers"

    def forward(self, ids: Tensor) -> Tensor:
        rows = nn.functional.embedding(ids, self.parts[0])
        result: Tensor = torch.ops.fly.dequantize.default([rows], self.format, self._dtype)
        return result


def weight_of_linear(module: nn.Module) -> Tensor | None:
    """As [N, K], if the module computes nothing but a linear layer."""
    kind = type(module)
    if kind.forward is nn.Linear.forward:
        return module.weight  # type: ignore[return-value]
    if (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return module.weight.t()  # type: ignore[operator]
    return None


def quantize_(model: Model, format: str, skip: Iterable[str] = ()) -> Model:
    """Swaps the model's linear layers for packed ones, in place, and gives the model.

    `skip` has names or patterns of layers to leave. A layer whose weight something else uses, as an
    embedding does a tied output layer's, is left too: packing it would only add memory.
    """
    if weight_of_linear(model) is not None:
        raise ValueError("a layer cannot be swapped by itself: put it in an nn.Sequential")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    names: dict[nn.Module, list[str]] = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    for pattern in patterns:
        if not any(fnmatch.filter(each, pattern) for each in names.values()):
            raise ValueError(f"`skip` has {pattern!r}, which names no module of the model")
    owners = collections.Counter(
        id(parameter) for module in names for parameter in module.parameters(recurse=False)
    )
    chosen = [
        paths
        for module, paths in names.items()
        if weight_of_linear(module) is not None
        and owners[id(module.weight)] <= 1
        and not any(
            fnmatch.filter(paths, each)
            for skipped in patterns
            for each in (skipped, f"{skipped}.*")
        )
    ]
    # Each old layer is freed as soon as it has been swapped.
    del names
    # An error must not leave half a model.
    for name, *_ in chosen:
        try:
            CHECKS["quantize"](weight_of_linear(model.get_submodule(name)).to("meta"), format)  # type: ignore[union-attr]
        except RuntimeError as error:
            raise ValueError(f"cannot quantise {name} (`skip` would leave it): {error}") from None
    for paths in chosen:
        layer = _quantized(model.get_submodule(paths[0]), format)
        for name in paths:
            model.set_submodule(name, layer)
    return model


def _quantized(module: nn.Module, format: str) -> PackedLinear:
    weight = weight_of_linear(module)
    assert weight is not None
    parts = torch.ops.fly.quantize(weight.detach(), format)
    layer = PackedLinear(parts, format, module.bias, weight.shape)  # type: ignore[arg-type]
    layer._dtype = weight.dtype
    return layer.train(module.training)
