"""Tensors with no data. `import fly_torch` loads this, so it must not import Dynamo or Inductor."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        """A symbolic size becomes fixed."""
        return Spec(tensor.dtype, tuple(map(int, tensor.shape)))

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


def forgetful_mode(allow_non_fake_inputs: bool = False) -> FakeTensorMode:
    """PyTorch's cache of fake results is shared by all modes, and grows with each new length."""
    mode: FakeTensorMode = FakeTensorMode(allow_non_fake_inputs=allow_non_fake_inputs)
    mode.cache_enabled = False
    return mode


@contextlib.contextmanager
def without_data() -> Iterator[None]:
    """New tensors are fake and on the CPU, and no mode of the caller's sees them."""
    with (
        with_data(),
        forgetful_mode(allow_non_fake_inputs=True),
        torch.device("cpu"),
    ):
        yield


@contextlib.contextmanager
def with_data() -> Iterator[None]:
    """New tensors are real, even while a graph is being traced."""
    with _disable_current_modes(), unset_fake_temporarily():
        yield
