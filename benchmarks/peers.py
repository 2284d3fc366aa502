"""Hand-written 4-bit products, on their own repacked weights. All but torch's are optional:
install `marlin`, `gemlite` or `humming-kernels` to see them in the tables."""

import functools
import importlib
from collections.abc import Callable

import torch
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


def _humming(config: dict[str, object], n: int, k: int) -> Layer:
    kind = importlib.import_module("humming.layer").HummingLayer
    layer = kind(
        shape_n=n, shape_k=k, weight_config=dict(config), torch_dtype=torch.bfloat16
    ).cuda()
    layer.load_from_unquantized(torch.randn(n, k, dtype=torch.bfloat16, device="cuda"))
    layer.transform()
    # Left to itself it would compile its choices for every batch size, not only for these.
    choose = importlib.import_module("humming.tune").get_heuristics_config
    return lambda x: layer(x, tuning_config=choose(layer.humming_config, x.shape[0]))


# By the workload that each stands beside.
GPU_PEERS: dict[str, dict[str, Callable[[int, int], Layer]]] = {
    "int4": {
        "tinygemm": tinygemm,
        "Marlin": marlin,
        "GemLite": gemlite,
        "Humming": functools.partial(
            _humming, {"dtype": "uint4", "group_size": GROUP, "has_zero_point": True}
        ),
    },
    "mxfp4": {
        "Humming": functools.partial(
            _humming, {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
        )
    },
}
