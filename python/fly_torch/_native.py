"""Conventions that Python shares with the C++ libraries."""

import os
import sys


def as_int64(value: int) -> int:
    """The signed number with the same 64 bits, which is how integers travel."""
    if not -(2**63) <= value < 2**64:
        raise OverflowError(f"{value} does not fit 64 bits")
    return value - 2**64 if value >= 2**63 else value


def logging_enabled() -> bool:
    return os.environ.get("FLY_TORCH_LOG", "") not in ("", "0")


def log(message: str) -> None:
    if logging_enabled():
        print(f"[fly-torch] {message}", file=sys.stderr)
