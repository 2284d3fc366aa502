"""Small cases whose values are compared with eager's, or with float64."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fly_torch._frontend.calls import Call
from fly_torch._frontend.trace import run_natively, trace
from fly_torch._tools.workloads import WORKLOADS

# Every workload rounds its weights to bfloat16.
_BOUND = 2**-7
# Ragged, so that tiles at the edges are tried too.
_ROWS, _DEPTH = 301, 1280


def run_alone(function: Callable[..., Any], *args: Tensor) -> tuple[Any, Call]:
    """The function's result, and the one kernel of ours that computed all of it."""
    calls: list[Call] = []

    def run_kernel(call: Call) -> list[Tensor]:
        calls.append(call)
        return run_natively(call)

    result, fallbacks = trace(function, args, run_kernel)
    if fallbacks or len(calls) != 1:
        raise RuntimeError(f"{len(calls)} kernels ran, and these fell back: {fallbacks}")
    return result, calls[0]


def _require_equal(actual: Any, expected: Any) -> None:
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if wrong := int((got.cpu().view(torch.uint8) != wanted.cpu().view(torch.uint8)).sum()):
            raise RuntimeError(f"{wrong} of {got.nbytes} bytes differ from eager")


def _require_close(actual: Tensor, exact: Tensor) -> None:
    error = float((actual.cpu().double() - exact).norm() / exact.norm())
    if not error < _BOUND:
        raise RuntimeError(f"the relative error is {error:.3g}, and its bound {_BOUND:.3g}")


def _integer_ops(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return a + b, a * b, a >> (b & 7), a < b, a.maximum(b), a // (b & 62 | 1), a.float(), a.long()


def _check_integers(dtype: torch.dtype, device: str) -> None:
    values = (torch.arange(256) << 8 * dtype.itemsize - 8 | torch.arange(256)).to(dtype)
    a, b = (each.contiguous() for each in torch.meshgrid(values, values, indexing="ij"))
    _require_equal(run_alone(_integer_ops, a.to(device), b.to(device))[0], _integer_ops(a, b))


def _check_decode(name: str, device: str) -> None:
    make, decode = WORKLOADS[name]
    parts = make(_ROWS, _DEPTH, device)
    _require_equal(run_alone(decode, *parts)[0], decode(*parts))


def linear_of(name: str) -> Callable[..., Tensor]:
    decode = WORKLOADS[name].decode
    return lambda x, *parts: F.linear(x, decode(*parts).to(x.dtype))


def _check_product(name: str, batch: int, dtype: torch.dtype, device: str) -> None:
    make, decode = WORKLOADS[name]
    parts, x = make(_ROWS, _DEPTH, device), torch.randn(batch, _DEPTH, dtype=dtype)
    exact = x.double() @ decode(*parts).cpu().double().t()
    _require_close(run_alone(linear_of(name), x.to(device), *parts)[0], exact)


def _check_experts(device: str) -> None:
    make, decode = WORKLOADS["mxfp4"]

    def experts(x: Tensor, ids: Tensor, blocks: Tensor, scales: Tensor) -> Tensor:
        return torch.bmm(x, decode(blocks[ids], scales[ids]).to(x.dtype).mT)

    parts = [part.unflatten(0, (4, -1)) for part in make(4 * _ROWS, _DEPTH, "cpu")]
    x, ids = torch.randn(3, 1, _DEPTH).bfloat16(), torch.tensor([3, 0, 2])
    actual, _ = run_alone(experts, *(each.to(device) for each in (x, ids, *parts)))
    _require_close(actual, experts(x.double(), ids, *parts))


def _check_backend(device: str) -> None:
    """Through Inductor, at a batch that is left to the vendor's product."""
    make, decode = WORKLOADS["int4"]
    parts, x = make(_ROWS, _DEPTH, device), torch.randn(300, _DEPTH).bfloat16()
    compiled = torch.compile(linear_of("int4"), backend="fly", options={"strict": True})
    exact = x.double() @ decode(*parts).cpu().double().t()
    _require_close(compiled(x.to(device), *parts), exact)


def cases() -> Iterator[tuple[str, Callable[[str], None]]]:
    for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64):
        yield f"integer ops, {dtype}", functools.partial(_check_integers, dtype)
    for name in WORKLOADS:
        yield f"{name} decode", functools.partial(_check_decode, name)
        for batch, dtype in ((1, torch.bfloat16), (11, torch.float16), (40, torch.bfloat16)):
            check = functools.partial(_check_product, name, batch, dtype)
            yield f"{name} product, batch {batch}, {dtype}", check
    yield "float32 product", functools.partial(_check_product, "int4", 3, torch.float32)
    yield "gathered experts", _check_experts
    yield "torch.compile", _check_backend
