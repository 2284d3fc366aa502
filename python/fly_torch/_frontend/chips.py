"""Which chip a torch device is, and whether the compiler knows it."""

import functools
import warnings

import torch

from fly_torch import _C


def open_device(device: torch.device) -> _C.Device:
    if device.type == "cpu":
        return _C.device("cpu", 0)
    return _C.device("hip" if torch.version.hip else "cuda", device.index)


def target_of(device: torch.device) -> str:
    return open_device(device).target


@functools.cache
def _is_known(chip: str) -> bool:
    try:
        _C.check_chip(chip)
    except RuntimeError as error:
        warnings.warn(f"{error}. PyTorch's own kernels run instead, more slowly.", stacklevel=1)
        return False
    return True


def has_unknown_chip(device: torch.device, raises: bool = False) -> bool:
    """Warns once for each such chip, unless it `raises`."""
    if device.type not in ("cpu", "cuda"):
        return False
    chip = open_device(device).chip
    if raises:
        _C.check_chip(chip)
    return not _is_known(chip)
