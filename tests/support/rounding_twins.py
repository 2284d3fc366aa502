"""Dense layers and models that round their inputs, in plain PyTorch."""

import copy

import fly_torch
import ml_dtypes
import torch

_BY_ROWS = {
    "int8": (127, torch.round),
    "fp8": (448, lambda values: values.to(torch.float8_e4m3fn).float()),
}
_BY_BLOCKS = {
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "mxfp6": ml_dtypes.float6_e2m3fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
}
MODES = [*_BY_ROWS, *_BY_BLOCKS]


def rounded(x, mode):
    x = x.detach().float()
    if mode in _BY_ROWS:
        largest, narrow = _BY_ROWS[mode]
        step = x.abs().amax(-1, keepdim=True) / largest
        return narrow(x / step) * step
    kind, blocks = _BY_BLOCKS[mode], x.unflatten(-1, (-1, 32))
    largest = torch.tensor(float(ml_dtypes.finfo(kind).max))
    step = 2 ** (blocks.abs().amax(-1, keepdim=True).log2().floor() - largest.log2().floor())
    codes = (blocks / step).clamp(-largest, largest).numpy().astype(kind).astype("float32")
    return (torch.from_numpy(codes) * step).flatten(-2)


def twin_of(model, mode):
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if isinstance(layer, fly_torch.PackedLinear):
            layer.unpack_().register_forward_pre_hook(lambda _, args: rounded(args[0], mode))
    return twin
