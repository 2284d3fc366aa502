"""vLLM's routed experts, on `torch.ops.fly.moe_linear`. vLLM's own method makes the parameters, and
its loaders fill them."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.oracle import int_wna16, mxfp4, nvfp4

from fly_torch._integrations.vllm import projections
from fly_torch._integrations.vllm.kernels import LAYOUTS

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}
# Other classes change what the experts compute, or look into vLLM's kernels.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
_CLAMPED = ("swigluoai", "swigluoai_uninterleave")
# While it is set, vLLM's methods are told that they will be emulated, which pads nothing.
_is_for_us = contextvars.ContextVar("is_for_us", default=False)


def _select(select: Callable[..., Any], emulation: object, *args: Any, **options: Any) -> Any:
    return (emulation, None) if _is_for_us.get() else select(*args, **options)


SELECTORS = {
    select: functools.partial(_select, select, backends.EMULATION)
    for select, backends in (
        (mxfp4.select_mxfp4_moe_backend, mxfp4.Mxfp4MoeBackend),
        (nvfp4.select_nvfp4_moe_backend, nvfp4.NvFp4MoeBackend),
        (int_wna16.select_wna16_moe_backend, int_wna16.WNA16MoEBackend),
    )
}


def _activate(hidden: Tensor, config: Any) -> Tensor:
    name, limit = config.activation.value, config.swiglu_limit
    if not config.activation.is_gated:
        return _FUNCTIONS[name.removesuffix("_no_mul")](hidden)
    gate, up = hidden.chunk(2, -1)
    if name == "swigluoai":
        gate, up, limit, alpha, beta = hidden[..., ::2], hidden[..., 1::2], 7.0, 1.702, 1.0
    elif name in _CLAMPED:
        alpha, beta = config.swiglu_alpha or 1.0, config.swiglu_beta or 0.0
    elif name == "silu" and limit is not None:
        alpha, beta = 1.0, 0.0
    else:
        return _FUNCTIONS[name](gate) * up
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(gate * alpha) * (up.clamp(-limit, limit) + beta)


class FlyExperts:
    """It comes before one of vLLM's methods."""

    moe: Any
    _read: Callable[[Any, str], projections.Projection]
    is_monolithic = supports_eplb = supports_expert_substitution = False
    accepts_quantized_input = supports_pre_processed_weights = False

    def get_fused_moe_quant_config(self, _layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        self._projections = {side: self._read(layer, side) for side in ("w13", "w2")}
        LAYOUTS.append(str(self._projections))

    def _project(self, layer: Any, side: str, x: Tensor, ids: Tensor) -> Tensor:
        format, names, shape, mode, up_factors = self._projections[side]
        parts = [getattr(layer, name) for name in names]
        bias = getattr(layer, f"{side}_bias", None) if self.moe.has_bias else None
        bias = bias if bias is None else bias.to(x.dtype)
        product = functools.partial(torch.ops.fly.moe_linear.default, x, parts, format, ids)
        if up_factors is None:
            return product(bias, shape, mode)  # type: ignore[no-any-return]
        gate, up = product(None, shape, mode).chunk(2, -1)
        both = torch.cat([gate, (up * getattr(layer, up_factors)[ids, None]).to(x.dtype)], -1)
        return both if bias is None else both + bias[ids]

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """The layer's runner sees to any shared experts."""
        ids = topk_ids.long()
        if layer.expert_map is not None:
            ids = layer.expert_map[ids].where(ids >= 0, -1)
        # To `moe_linear`, -1 is the last expert. To vLLM it is none.
        is_routed, ids, shares = ids >= 0, ids.clamp(min=0), topk_weights[..., None]
        if layer.apply_router_weight_on_input:
            x = (x[:, None] * shares).to(x.dtype)
        hidden = _activate(self._project(layer, "w13", x, ids), self.moe)
        results = self._project(layer, "w2", hidden, ids)
        results = results if layer.apply_router_weight_on_input else results * shares
        return results.where(is_routed[..., None], 0).sum(-2).to(x.dtype)


@functools.cache
def _class_over(theirs: type) -> type:
    """vLLM's loaders go by the name of a method's class."""
    read = functools.partialmethod(projections.READERS[theirs])
    return type(theirs.__name__, (FlyExperts, theirs), {"_read": read})


def can_serve(layer: Any) -> bool:
    config = layer.moe_config
    name, parallel = config.activation.value.removesuffix("_no_mul"), config.moe_parallel_config
    return (
        type(layer).__name__ in _LAYERS
        and name in (*_FUNCTIONS, *_CLAMPED)
        and config.moe_backend == "auto"
        and not (config.is_lora_enabled or parallel.enable_eplb or parallel.use_all2all_kernels)
    )


def is_slow(method: Any) -> bool:
    """Whether vLLM would decode whole weights."""
    backends = (each for name, each in vars(method).items() if name.endswith("_backend"))
    return any(getattr(each, "name", None) == "EMULATION" for each in backends)


def is_wide(method: Any) -> bool:
    """Whether its activations keep their 16 bits."""
    return projections.activation_key(method) is None


def our_method(ask: Callable[[], Any]) -> Any:
    """`ask` gives vLLM's method for the layer. None, if we cannot read that."""
    token = _is_for_us.set(True)
    try:
        method = ask()
    except (AssertionError, NotImplementedError, ValueError):
        return None
    finally:
        _is_for_us.reset(token)
    if not projections.can_read(method):
        return None
    # Else a rank would hold the input scales of all ranks' experts.
    method.use_global_sf = False
    theirs: type = type(method)
    ours: Any = object.__new__(_class_over(theirs))
    vars(ours).update(vars(method))
    return ours
