"""fly-torch: fused unpack and dequantise kernels behind `torch.compile(backend="fly")`.

The names in `__all__` are the public API. Everything else is private.
"""

from typing import TYPE_CHECKING

from fly_torch._kernel import Kernel

if TYPE_CHECKING:
    from fly_torch._explain import explain

__all__ = ["Kernel", "explain"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    # Only `explain` needs torch, which is slow to import.
    if name == "explain":
        from fly_torch._explain import explain

        return explain
    raise AttributeError(f"module 'fly_torch' has no attribute {name!r}")
