"""`mode="max-autotune"`: times a GPU product's most promising schedules, and keeps the winner."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

import sympy
import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from fly_torch import _C, _native
from fly_torch._frontend.calls import Call
from fly_torch._frontend.partition import Group
from fly_torch._frontend.products import Product
from fly_torch._frontend.region import Region, SymbolSource, write_region
from fly_torch._frontend.sizes import example_of
from fly_torch._frontend.translate.expr import value_of

_VARIANTS = 16


def _zeros_like(node: Node) -> torch.Tensor:
    """Zero is a valid index, which random bits would not be."""
    value = value_of(node)
    sizes, strides = ([example_of(each) for each in part] for part in (value.shape, value.stride()))
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    storage = torch.zeros(span * value.element_size(), dtype=torch.uint8, device=value.device)
    return storage.view(value.dtype).as_strided(sizes, strides)


def _fastest(regions: list[Region]) -> int:
    tensors = [_zeros_like(node) for node in regions[0].tensors]
    numbers = regions[0].example_sizes() + [0] * len(regions[0].integers)
    times = []
    for region in regions:
        op, args = Call(region.description, tensors, numbers).pack()
        times.append(benchmarker.benchmark_gpu(functools.partial(op, *args)))
    _native.log(f"milliseconds of each schedule: {times}")
    return times.index(min(times))


def _record_of(region: Region, device: torch.device) -> Path | None:
    folder = _C.cache_folder()
    facts = (_C.build_id(), torch.cuda.get_device_name(device), region.description)
    key = hashlib.sha256(repr((facts, region.example_sizes())).encode()).hexdigest()
    return Path(folder, f"{key}.schedule") if folder else None


def _recall(record: Path) -> int | None:
    """Every variant gives right results, so a damaged record can only cost time."""
    with contextlib.suppress(OSError, ValueError):
        if (variant := int(record.read_text())) in range(_VARIANTS):
            return variant
    return None


def _keep(record: Path, variant: int) -> None:
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=record.parent, delete=False) as file:
            file.write(str(variant))
        os.replace(file.name, record)


def tuned(product: Product, sources: dict[sympy.Symbol, SymbolSource]) -> Group:
    """For the sizes that were traced. Other batches keep their default schedules."""
    device = value_of(product.node).device
    if device.type == "cpu":
        return product.with_schedule()
    groups = [product.with_schedule(product.example_batch(), each) for each in range(_VARIANTS)]
    record = _record_of(write_region(groups[0], sources), device)
    variant = _recall(record) if record else None
    if variant is None:
        regions = [write_region(group, sources) for group in groups]
        with unset_fake_temporarily(), _disable_current_modes(), torch.cuda.device(device):
            variant = _fastest(regions)
        if record:
            _keep(record, variant)
    return groups[variant]
