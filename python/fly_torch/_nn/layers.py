"""Packed layers."""

import importlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fly_torch._nn.activations import asked_for
from fly_torch._nn.packed import Packed

CONV1D = ("transformers.pytorch_utils", "Conv1D")


class _ModeName:
    """Unlike a property, it gives way: hooks often keep a layer's outputs under this name."""

    def __get__(self, layer: Packed | None, _kind: object = None) -> Any:
        if layer is None:
            return self
        try:
            return nn.Module.__getattr__(layer, "activations")
        except AttributeError:
            return layer._mode


class PackedLinear(Packed):
    """`nn.Linear` with a packed weight. The arguments are those of `torch.ops.fly.linear`. With an
    `order`, column j of the parts is column `order[j]` of the weight."""

    __module__ = "fly_torch._layers"
    _SIZES = ("in_features", "out_features")
    activations = _ModeName()

    def __init__(
        self,
        parts: Sequence[Tensor],
        format: str,
        bias: Tensor | None = None,
        shape: Sequence[int] | None = None,
        order: Tensor | None = None,
        activations: str | None = None,
    ) -> None:
        super().__init__(parts, format, shape, order)
        self._quantizing(asked_for(activations))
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
        return self._multiply(x, self.bias)

    def _dense_class(self) -> type[nn.Module]:
        return (
            vars(importlib.import_module(CONV1D[0]))[CONV1D[1]] if self._transposed else nn.Linear
        )


class PackedEmbedding(Packed):
    """`nn.Embedding` with a packed weight."""

    __module__ = "fly_torch._layers"
    _SIZES = (
        *("num_embeddings", "embedding_dim", "padding_idx"),
        *("max_norm", "norm_type", "scale_grad_by_freq", "sparse"),
    )

    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type = 2.0
    scale_grad_by_freq = sparse = False

    @property
    def num_embeddings(self) -> int:
        return self._shape[0]

    @property
    def embedding_dim(self) -> int:
        return self._shape[1]

    def forward(self, ids: Tensor) -> Tensor:
        return self._rows(ids, self._dtype)

    def _dense_class(self) -> type[nn.Module]:
        return nn.Embedding


def weight_of_linear(module: nn.Module) -> Tensor | None:
    """As [N, K], if the module computes nothing but a linear layer."""
    kind = type(module)
    if kind.forward is nn.Linear.forward:
        return module.weight  # type: ignore[return-value]
    if (kind.__module__, kind.__name__) == CONV1D:
        return module.weight.t()  # type: ignore[operator]
    return None
