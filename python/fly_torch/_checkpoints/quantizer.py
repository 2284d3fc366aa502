"""Pickles name these classes by this path."""

from fly_torch._integrations.transformers import FlyConfig, FlyQuantizer

__all__ = ["FlyConfig", "FlyQuantizer"]
