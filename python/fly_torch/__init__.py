"""fly-torch: fused unpack, dequantise and matmul kernels behind `torch.compile(backend="fly")`.

The names in `__all__`, and the ops of `torch.ops.fly` that have no leading underscore, are the
public API. Everything else is private.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

from fly_torch._integrations.imports import import_after
from fly_torch._kernel import Kernel

if TYPE_CHECKING:
    from fly_torch._checkpoints import from_pretrained
    from fly_torch._checkpoints.quantizer import FlyConfig
    from fly_torch._formats import register_format
    from fly_torch._frontend.packages import compile_and_package
    from fly_torch._integrations.compiling import compile_
    from fly_torch._integrations.packed_cache import PackedCache
    from fly_torch._nn.layers import PackedLinear
    from fly_torch._nn.parallel import ColwiseParallel, RowwiseParallel
    from fly_torch._nn.quantizing import quantize_
    from fly_torch._nn.repacking import repack_
    from fly_torch._tools.explain import explain

__all__ = [
    "ColwiseParallel",
    "FlyConfig",
    "Kernel",
    "PackedCache",
    "PackedLinear",
    "RowwiseParallel",
    "compile_",
    "compile_and_package",
    "explain",
    "from_pretrained",
    "quantize_",
    "register_format",
    "repack_",
]
__version__ = "0.1.0"

# These are slow to import, or need packages that the rest does not.
_MODULES = {
    "ColwiseParallel": "_nn.parallel",
    "FlyConfig": "_checkpoints.quantizer",
    "PackedCache": "_integrations.packed_cache",
    "PackedLinear": "_nn.layers",
    "RowwiseParallel": "_nn.parallel",
    "compile_": "_integrations.compiling",
    "compile_and_package": "_frontend.packages",
    "explain": "_tools.explain",
    "from_pretrained": "_checkpoints",
    "quantize_": "_nn.quantizing",
    "register_format": "_formats",
    "repack_": "_nn.repacking",
}

# `Kernel` works where torch is not installed.
if importlib.util.find_spec("torch"):
    importlib.import_module("fly_torch._ops")
    import_after(
        {
            "transformers.modeling_utils": "fly_torch._integrations.transformers",
            "peft": "fly_torch._integrations.peft",
            "diffusers.models.modeling_utils": "fly_torch._integrations.diffusers.models",
            "diffusers.loaders.lora_pipeline": "fly_torch._integrations.diffusers.loras",
        }
    )


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'fly_torch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fly_torch.{_MODULES[name]}"), name)
