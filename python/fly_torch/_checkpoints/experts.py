"""Pickles name this class by this path."""

from fly_torch._nn.experts import PackedExperts

__all__ = ["PackedExperts"]
