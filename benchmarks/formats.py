"""A packed layer in each built-in format, beside a dense one."""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import fly_torch
import gguf
import torch
from decodes import CPU_SHAPE, GPU_SHAPE, total_bytes
from fly_torch._formats import FORMATS
from fly_torch._tools.timing import gpu_time, host_times, rotation
from processes import alone, side_by_side
from report import Row, Tables, main, print_table
from torch import Tensor

ops = torch.ops.fly
GROUP = 128
BATCHES = {"cuda": [1, 16, 64, 256, 2048], "cpu": [1, 16]}


class Case(NamedTuple):
    format: str
    # Takes N and K, and gives parts on the default device.
    make: Callable[[int, int], list[Tensor]]
    dtype: torch.dtype = torch.bfloat16
    repack: bool = False


def _bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def _words(rows: int, columns: int) -> Tensor:
    return _bytes(rows, columns * 4).view(torch.int32)


def _scales(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    return (torch.rand(shape) * 0.02 + 0.005).to(dtype)


def _quantized(format: str, n: int, k: int) -> list[Tensor]:
    parts: list[Tensor] = ops.quantize(torch.randn(n, k, dtype=torch.bfloat16), format)
    return parts


def _gptq(bits: int, n: int, k: int) -> list[Tensor]:
    return [_words(k * bits // 32, n), _words(k // GROUP, n * bits // 32), _scales(k // GROUP, n)]


def _act_order(n: int, k: int) -> list[Tensor]:
    return [*_gptq(4, n, k), (torch.randperm(k) // GROUP).int()]


def _awq(n: int, k: int) -> list[Tensor]:
    return [_words(k, n // 8), *_gptq(4, n, k)[1:]]


def _nested_nf4(n: int, k: int) -> list[Tensor]:
    codes, absmax, book = _quantized("nf4", n, k)
    nested = [torch.rand(len(absmax) // 256), torch.linspace(-1, 1, 256), torch.tensor(1.0)]
    return [codes, _bytes(len(absmax)), book, *nested]


def random_gguf(format: str, n: int, k: int) -> list[Tensor]:
    """Wherever a scale lies, these bits keep it finite and not subnormal."""
    kind = gguf.GGMLQuantizationType[format.partition("_")[2].upper()]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return [_bytes(n, k // weights * size) & 0x7B | 0x20]


CASES = {
    **{
        name: Case(name, functools.partial(_quantized, name))
        for name in ("int4", "int8", "mxfp4", "mxfp6_e2m3", "mxfp8_e4m3", "nvfp4", "nf4")
    },
    "nf4_nested": Case("nf4", _nested_nf4),
    **{
        f"gptq_int{bits}": Case(f"gptq_int{bits}", functools.partial(_gptq, bits), torch.float16)
        for bits in (2, 3, 4, 8)
    },
    "gptq_act_order": Case("gptq_int4", _act_order, torch.float16),
    "awq": Case("awq", _awq, torch.float16),
    "bitnet": Case("bitnet", lambda n, k: [_bytes(n // 4, k), _scales(1, dtype=torch.bfloat16)]),
    **{
        name: Case(name, functools.partial(random_gguf, name)) for name in FORMATS if "gguf" in name
    },
}
CASES |= {f"{name}+repack": case._replace(repack=True) for name, case in CASES.items()}


def make_layer(name: str, n: int, k: int) -> Any:
    if name == "dense":
        return torch.nn.Linear(k, n, bias=False, dtype=torch.bfloat16)
    case = CASES[name]
    return fly_torch.PackedLinear(case.make(n, k), case.format, None, (n, k)).to(case.dtype)


def calls_by_batch(
    name: str, device: str, batches: list[int]
) -> dict[int, list[Callable[[], Tensor]]]:
    """One call for each copy of the layer, after a check of its values."""
    n, k = GPU_SHAPE if device == "cuda" else CPU_SHAPE
    with torch.device(device):
        layer = make_layer(name, n, k)
    weight, copies = layer.weight, [layer]
    if device == "cuda":
        copies = rotation(lambda: copy.deepcopy(layer), total_bytes(layer.state_dict().values()))
    if name != "dense" and CASES[name].repack:
        layer, *_ = [fly_torch.repack_(each) for each in copies]
    inputs = [weight.new_empty(m, k).normal_() for m in batches]
    for x in inputs:
        exact = x[:16].double() @ weight.double().t()
        if not (layer(x)[:16] - exact).norm() < 2**-7 * exact.norm():
            raise SystemExit(f"{name} is outside its error bound at a batch of {len(x)}")
    return {len(x): [functools.partial(each, x) for each in copies] for x in inputs}


def time_each(calls: dict[str, list[Callable[[], Tensor]]], device: str) -> dict[str, float]:
    if device == "cpu":
        return host_times({name: own[0] for name, own in calls.items()}, 31, 8)
    with alone():
        return {name: gpu_time(own, 9) for name, own in calls.items()}


@torch.inference_mode()
def rows_for(names: list[str], device: str, batches: list[int]) -> dict[str, Row]:
    calls = {name: calls_by_batch(name, device, batches) for name in names}
    rows: dict[str, Row] = {name: {} for name in calls}
    # Small batches come first: a large one heats a card, and slows what follows it.
    for m in batches:
        for name, time in time_each({name: own[m] for name, own in calls.items()}, device).items():
            rows[name][str(m)] = time
    return rows


def measure(device: str, options: Any) -> Tables:
    names, batches = ["dense", *options.cases], sorted({1, *(options.batches or BATCHES[device])})
    if device == "cuda":
        jobs = min(options.jobs, len(names))
        shares = side_by_side(rows_for, [(names[at::jobs], device, batches) for at in range(jobs)])
        rows = {name: shares[at % jobs][name] for at, name in enumerate(names)}
    else:
        rows = rows_for(names, device, batches)
    n, k = GPU_SHAPE if device == "cuda" else CPU_SHAPE
    title = f"{device}: {n} x {k}, microseconds by format and batch"
    print_table(title, rows, lambda _, row: ["dense"] * (row["1"] > rows["dense"]["1"]))
    return {title: rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--batches", nargs="+", type=int)
    parser.add_argument("--jobs", type=int, default=4, help="GPU processes that compile at once")
    main(parser, "formats", measure)
