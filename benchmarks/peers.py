"""Hand-written 4-bit products, on their own repacked weights. All but torch's are optional:
install `marlin`, `gemlite` or `humming-kernels` to see them in the tables."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Layer = Callable[[Tensor], Tensor]
GROUP = 128


def _scales(*shape: int, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> Tensor:
    return (torch.rand(shape, device=device) * 0.02 + 0.005).to(dtype)


def torch_cpu(n: int, k: int) -> Layer:
    codes = torch.randint(16, (n, k), dtype=torch.int32)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales = _scales(k // GROUP, n, 2, device="cpu")
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, GROUP, scales)


def tinygemm(n: int, k: int) -> Layer:
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    packed, scales = torch._convert_weight_to_int4pack(codes, 8), _scales(k // GROUP, n, 2)
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, scales)


class TinygemmLinear(torch.nn.Module):
    def __init__(self, n: int, k: int) -> None:
        super().__init__()
        self.layer = tinygemm(n, k)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.flatten(0, -2).contiguous()).view(*x.shape[:-1], -1)


def marlin(n: int, k: int) -> Layer:
    """It has only float16, so it reads the same bits as that."""
    library = importlib.import_module("marlin")
    packed = torch.randint(256, (k // 16, n * 8), dtype=torch.uint8, device="cuda").view(
        torch.int32
    )
    scales = _scales(k // GROUP, n, dtype=torch.float16)
    locks = torch.zeros(n // 128 * 16, dtype=torch.int32, device="cuda")

    def layer(x: Tensor) -> Tensor:
        output = x.new_empty((x.shape[0], n), dtype=torch.float16)
        library.mul(x.view(torch.float16), packed, output, scales, locks)
        return output

    return layer


def gemlite(n: int, k: int) -> Layer:
    helper = importlib.import_module("gemlite").helper
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device="cuda")
    scales = _scales(n * k // GROUP, 1)
    layer: Layer = helper.A16W4_HQQ_INT().from_weights(codes, scales, torch.full_like(scales, 8))
    return layer


_HUMMING_FORMATS: dict[str, dict[str, object]] = {
    "int4": {"dtype": "uint4", "group_size": GROUP, "has_zero_point": True},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


def _humming_layer(format: str, *shape: int, **options: Any) -> Any:
    kind = importlib.import_module("humming.layer").HummingLayer
    config = dict(_HUMMING_FORMATS[format])
    layer = kind(*shape[-2:], weight_config=config, torch_dtype=torch.bfloat16, **options).cuda()
    layer.load_from_unquantized(torch.randn(shape, dtype=torch.bfloat16, device="cuda"))
    layer.transform()
    return layer


def _humming_choice(layer: Any, rows: int, kind: str = "dense") -> Any:
    """Left to itself it would compile its choices for every batch size, not only for these."""
    choose = importlib.import_module("humming.tune").get_heuristics_config
    return choose(layer.humming_config, rows, gemm_type=kind)


def humming(format: str, n: int, k: int, activations: str | None = None) -> Layer:
    inputs = {"int8": {"dtype": "int8"}, "fp8": {"dtype": "float8e4m3"}}.get(activations or "")
    layer = _humming_layer(format, n, k, input_config=inputs)
    return lambda x: layer(x, tuning_config=_humming_choice(layer, len(x)))


def humming_experts(
    format: str, experts: int, matrices: Sequence[tuple[int, int]]
) -> Callable[[Tensor], Callable[[], object]] | None:
    """From a routing to its grouped products alone, on rows that are sorted already."""
    if not importlib.util.find_spec("humming"):
        return None
    options = {"num_experts": experts, "pad_n_to_multiple": 128, "pad_k_to_multiple": 128}
    layers = [_humming_layer(format, experts, *each, **options) for each in matrices]

    def prepare(ids: Tensor) -> Callable[[], object]:
        kind, rows = "grouped_contiguous", ids.numel()
        starts = F.pad(ids.flatten().bincount(minlength=experts).cumsum(0), (1, 0))
        calls = [
            functools.partial(
                layer,
                torch.randn(rows, k, dtype=torch.bfloat16, device="cuda"),
                expert_layout=starts,
                compute_config={"gemm_type": kind},
                tuning_config=_humming_choice(layer, rows, kind),
            )
            for layer, (_, k) in zip(layers, matrices, strict=True)
        ]
        return lambda: [call() for call in calls]

    return prepare


# By the workload that each stands beside.
GPU_PEERS: dict[str, dict[str, Callable[[int, int], Layer]]] = {
    "int4": {
        "tinygemm": tinygemm,
        "Marlin": marlin,
        "GemLite": gemlite,
        "Humming": functools.partial(humming, "int4"),
    },
    "mxfp4": {"Humming": functools.partial(humming, "mxfp4")},
}
