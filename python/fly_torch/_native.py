"""The compiler library, which answers requests in JSON (csrc/Requests.cpp)."""

import ctypes
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any


class NodeError(RuntimeError):
    """The compiler cannot take a node of a region."""

    def __init__(self, message: str, node: int, eager_refuses: bool) -> None:
        super().__init__(message)
        self.node = node
        self.eager_refuses = eager_refuses


@functools.cache
def _library() -> ctypes.CDLL:
    path = Path(__file__).with_name("libfly_torch.so")
    if not path.exists():
        raise ImportError(f"{path} is missing: run `make build` in the checkout, or reinstall")
    library = ctypes.CDLL(str(path))
    library.flyTorchRequest.argtypes = [ctypes.c_char_p]
    library.flyTorchRequest.restype = ctypes.c_char_p
    return library


def request(name: str, **fields: object) -> dict[str, Any]:
    message = json.dumps({"request": name, **fields}).encode()
    reply: dict[str, Any] = json.loads(_library().flyTorchRequest(message))
    kind = reply.get("error")
    if kind is None:
        return reply
    if "node" in reply:
        raise NodeError(reply["message"], reply["node"], eager_refuses=kind == "refused")
    raise (IndexError if kind == "index" else RuntimeError)(reply["message"])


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
