"""Takes packed tensors through code that was written to rename and rearrange dense ones."""

import contextlib
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fly_torch._checkpoints.diffusion.weights import Weight

_SPLITS = ("chunk", "split", "split_with_sizes")
_JOINS = ("cat", "concat", "concatenate")


class Rows(Tensor):
    """A stored tensor, with the shape that it decodes to. What only splits or joins its rows leaves
    it packed. Any other operation gets its decoded values."""

    stored: Weight
    was_read = False

    @classmethod
    def of(cls, stored: Weight) -> "Rows":
        dtype = torch.float32 if stored.format else stored.parts[0].dtype
        rows = torch.empty(stored.shape, dtype=dtype, device="meta").as_subclass(cls)
        rows.stored = stored
        return rows

    def dense(self) -> Tensor:
        return self.stored.decoded()

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__" and function.__self__.__name__ == "device":
            return args[0].stored.parts[0].device
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise ValueError(f"diffusers' conversion changes a tensor in place, by {name}")
        with torch._C.DisableTorchFunctionSubclass():
            shapes = tree_map_only(Tensor, lambda each: each.to("meta"), (args, kwargs))
            outline = function(*shapes[0], **shapes[1])
            if not any(isinstance(each, Tensor) for each in tree_leaves(outline)):
                return outline
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            for each in tensors:
                if isinstance(each, Rows):
                    each.was_read = True
            with contextlib.suppress(ValueError):
                return _still_packed(name, args, tensors, outline)
        args, kwargs = tree_map_only(Rows, Rows.dense, (args, kwargs))
        return function(*args, **kwargs)


def _still_packed(name: str, args: Any, tensors: list[Any], outline: Any) -> Any:
    """`outline` is the result on meta tensors."""
    if all(isinstance(each, Rows) and each.ndim == 2 for each in tensors) and all(
        each.shape[1:] == tensors[0].shape[1:] for each in [*tensors, *tree_leaves(outline)]
    ):
        first, *others = (each.stored for each in tensors)
        if name in _SPLITS:
            ends = itertools.pairwise(itertools.accumulate(map(len, outline), initial=0))
            return tuple(Rows.of(first.rows(slice(*each))) for each in ends)
        if name in ("clone", "contiguous", *_JOINS):
            return Rows.of(first.followed_by(others) if others else first)
        if name == "__getitem__" and isinstance(args[1], slice):
            return Rows.of(first.rows(args[1]))
    raise ValueError(f"{name} does more than move rows")
