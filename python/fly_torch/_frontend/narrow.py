"""The op that says of a product that its activations have been quantised."""

import torch
from torch import Tensor

_library = torch.library.Library("fly", "FRAGMENT")
_library.define("_narrow_product(Tensor activations, Tensor weights) -> Tensor")


def _multiply(activations: Tensor, weights: Tensor) -> Tensor:
    """As a `narrow` `graph.product`. This runs only where we have no kernel."""
    return activations.float() @ weights.float()


def _multiply_without_data(activations: Tensor, weights: Tensor) -> Tensor:
    return activations.new_empty(*activations.shape[:-1], weights.shape[-1], dtype=torch.float32)


_library.impl("_narrow_product", _multiply, "CompositeExplicitAutograd")
torch.library.register_fake("fly::_narrow_product", _multiply_without_data, lib=_library)
narrow_product = torch.ops.fly._narrow_product.default
