"""Pickles name these classes by this path."""

from fly_torch._nn.layers import PackedEmbedding, PackedLinear

__all__ = ["PackedEmbedding", "PackedLinear"]
