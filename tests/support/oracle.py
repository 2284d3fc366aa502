"""Eager, with NumPy standing in for the uint16, uint32 and uint64 ops that eager lacks."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)

_ELEMENTWISE = {
    **{name: getattr(np, name) for name in ("add", "abs", "minimum", "maximum", "fmod", "sign")},
    **{f"bitwise_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "sub": np.subtract,
    "rsub": lambda left, right: right - left,
    "mul": np.multiply,
    "neg": np.negative,
    "div": np.floor_divide,
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
    "__lshift__": np.left_shift,
    "__rshift__": np.right_shift,
    "bitwise_left_shift": np.left_shift,
    "bitwise_right_shift": np.right_shift,
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "clamp": lambda value, low, high: np.minimum(np.maximum(value, low), high),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_LOGICAL = ("logical_and", "logical_or", "logical_xor", "logical_not", "any", "all")
_ORDERED = ("amin", "amax", "argmin", "argmax", "min", "max")
_MOVING = (
    "where",
    "index",
    "index_select",
    "gather",
    "flip",
    "roll",
    "masked_fill",
    "constant_pad_nd",
)


def _signed(dtype):
    return getattr(torch, str(dtype).removeprefix("torch.u"))


def _through_numpy(name, args):
    dtype = torch.result_type(*args[:2]) if len(args) > 1 else args[0].dtype
    device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
    bits = 2 ** (8 * dtype.itemsize)
    arrays = [
        arg.cpu().to(dtype).numpy()
        if isinstance(arg, torch.Tensor)
        else np.array(arg % bits, dtype=str(dtype).removeprefix("torch."))
        for arg in args
    ]
    if name in ("div", "floor_divide", "remainder", "fmod") and not arrays[1].all():
        raise RuntimeError("ZeroDivisionError")
    with np.errstate(over="ignore"):
        return torch.from_numpy(np.array(_ELEMENTWISE[name](*arrays))).to(device)


class Oracle(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        try:
            return op(*args, **kwargs)
        except (NotImplementedError, RuntimeError) as error:
            tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
            wide = next((each.dtype for each in tensors if each.dtype in WIDE_UNSIGNED), None)
            if wide is None or "not implemented for" not in str(error):
                raise
            name = op.overloadpacket.__name__
            if name in _ELEMENTWISE:
                return _through_numpy(name, args)
            if name not in (*_LOGICAL, *_ORDERED, *_MOVING):
                raise

        # With the top bit flipped, signed order is unsigned order.
        flip = torch.iinfo(_signed(wide)).min if name in _ORDERED else 0

        def to_signed(tensor):
            return tensor.view(_signed(wide)) ^ flip if tensor.dtype == wide else tensor

        def to_unsigned(tensor):
            return (tensor ^ flip).view(wide)

        result = op(*tree_map_only(torch.Tensor, to_signed, args), **kwargs)
        if isinstance(result, tuple):
            return to_unsigned(result[0]), result[1]
        return result if name in _LOGICAL or name.startswith("arg") else to_unsigned(result)
