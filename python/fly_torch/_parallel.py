"""Pickles name these classes by this path."""

from fly_torch._nn.parallel import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "RowwiseParallel"]
