"""Pickles name the backend of a compiled module by this path."""

from fly_torch._frontend.backend import _Backend

__all__ = ["_Backend"]
