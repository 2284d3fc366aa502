"""`compile_`: one line that makes a model fast."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from fly_torch._frontend.blocks import compile_module
from fly_torch._nn.repacking import repack_

Model = TypeVar("Model", bound=nn.Module)


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers that have parts of their own."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            if any(child.children()):
                yield child
        else:
            yield from _listed(child)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Empty unless they are most of the model, whose other parts would stay uncompiled."""
    blocks = list(_listed(model))
    counts = Counter(map(type, blocks))
    repeated = [each for each in blocks if counts[type(each)] > 1]
    inside = {part for each in repeated for part in each.modules()}
    return repeated if 2 * len(inside) >= len([*model.modules()]) else []


def _generator_in(model: nn.Module) -> nn.Module | None:
    """The model itself, or the one that an adapter wraps."""
    library = sys.modules.get("transformers.generation.utils")
    found = (
        each for each in model.modules() if library and isinstance(each, library.GenerationMixin)
    )
    return next(found, None)


def compile_(model: Model) -> Model:
    """Makes a model fast in place, and gives it. For a model of transformers that generates, that
    is its `generate`; for any other module, calling it. Kernels are compiled at their first use."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"compile_ takes a torch.nn.Module, not a {type(model).__name__}; "
            "of a pipeline, pass its model or its transformer"
        )
    if (generator := _generator_in(model)) is not None:
        from fly_torch._integrations.generation import speed_up_generate

        speed_up_generate(generator, list(_listed(generator)))
    else:
        for block in repeated_blocks(repack_(model)) or [model]:
            compile_module(block)
    return model
