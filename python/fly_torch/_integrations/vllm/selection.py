"""Which layers are ours. vLLM chooses a kernel first, and we look at what it chose."""

import contextlib
import functools
import sys
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear import (
    CPUWNA16LinearKernel,
    EmulationMxfp4LinearKernel,
    EmulationMxfp6LinearKernel,
    EmulationNvFp4LinearKernel,
    NvFp4LinearLayerConfig,
    _get_linear_backend,
    choose_mp_linear_kernel,
    init_mxfp4_linear_kernel,
    init_mxfp6_linear_kernel,
    init_nvfp4_linear_kernel,
    register_linear_kernel,
)
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig, AutoAWQLinearMethod
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsW4A4Fp4,
    compressed_tensors_wNa4,
    compressed_tensors_wNa8,
)
from vllm.model_executor.layers.quantization.modelopt import ModelOptLinearMethod
from vllm.model_executor.layers.quantization.quark.schemes.quark_nvfp4 import QuarkNVFP4
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Dynamic
from vllm.platforms import current_platform

from fly_torch._integrations.vllm.kernels import (
    LAYOUTS,
    FlyIntegerKernel,
    FlyMxFp4Kernel,
    FlyMxFp6Kernel,
    FlyNvFp4Kernel,
)
from fly_torch._integrations.vllm.methods import FlyAwqMethod, FlyGptqConfig, FlyGptqMethod
from fly_torch._integrations.wrapping import wrap_method

# Only loggers under this name have vLLM's handler.
_logger = init_logger("vllm.fly_torch")
# Their layers have integer activations, which their call of the selector does not show.
_NARROW = (compressed_tensors_wNa4, compressed_tensors_wNa8)
# The parameter that has each slice's global scale, and whether it divides.
_GLOBAL_SCALES = {
    CompressedTensorsW4A4Fp4: ("weight_global_scale", True),
    ModelOptLinearMethod: ("weight_scale_2", False),
    QuarkNVFP4: ("weight_scale_2", False),
}
_takes_all = False


def _user_chose(quantization: str) -> bool:
    return bool(_get_linear_backend(quantization=quantization) != "auto")


def _announce(layers: str, theirs: type | None) -> None:
    instead = f"in place of {theirs.__name__}" if theirs else "for which vLLM has no kernel"
    _logger.info_once("fly-torch serves %s layers, %s", layers, instead)


def _is_weight_only(kernel: Any, asked: object) -> bool:
    """Older releases of vLLM do not tell which kernels ignore what the checkpoint asks."""
    executed = getattr(kernel, "executed_activation_key", lambda key: key)
    return asked is None or executed(asked) is None


def _choose_integer(config: Any, *arguments: Any, **options: Any) -> Any:
    choose = functools.partial(choose_mp_linear_kernel, config, *arguments, **options)
    if _user_chose("mixed_precision") or not FlyIntegerKernel.can_implement(config)[0]:
        return choose()
    try:
        theirs = choose()
    except ValueError:
        theirs = None
    # vLLM chooses this one on any CPU, but its build for AVX2 leaves the op out.
    if theirs is CPUWNA16LinearKernel and not hasattr(torch.ops._C, "cpu_gemm_wna16"):
        theirs = None
    if theirs and not _takes_all:
        return theirs
    _announce(f"{config.weight_type.size_bits}-bit integer", theirs)
    return FlyIntegerKernel


def _init_mx(name: str, init: Any, ours: Any, *arguments: Any, **options: Any) -> Any:
    theirs = init(*arguments, **options)
    if isinstance(theirs, ours):
        _announce(name.upper(), None)
        return theirs
    # A layer that is about to be quantised anew has a placeholder, with no config.
    config = getattr(theirs, "config", None)
    if config is None or _user_chose(name) or not ours.can_implement(config)[0]:
        return theirs
    if isinstance(theirs, EmulationMxfp4LinearKernel | EmulationMxfp6LinearKernel):
        if name == "mxfp4" and envs.VLLM_MXFP4_EMULATION_DEQUANT_AT_LOAD and not _takes_all:
            return theirs
    elif not (_takes_all and _is_weight_only(theirs, config.activation_quant_key)):
        return theirs
    _announce(name.upper(), type(theirs))
    return ours(config)


def _init_nvfp4(use_a16: bool = False, *arguments: Any, **options: Any) -> Any:
    init = functools.partial(init_nvfp4_linear_kernel, use_a16, *arguments, **options)
    if _user_chose("nvfp4_w4a16" if use_a16 else "nvfp4_w4a4"):
        return init()
    try:
        theirs = init()
    except ValueError:
        # For weights alone it insists on Marlin, whatever the device.
        _announce("NVFP4", None)
        return FlyNvFp4Kernel(NvFp4LinearLayerConfig(), rounds=not use_a16)
    is_emulated = isinstance(theirs, EmulationNvFp4LinearKernel)
    is_weight_only = _is_weight_only(theirs, None if use_a16 else kNvfp4Dynamic)
    if not hasattr(theirs, "config") or not (is_emulated or (_takes_all and is_weight_only)):
        return theirs
    _announce("NVFP4", type(theirs))
    return FlyNvFp4Kernel(theirs.config, rounds=not use_a16)


def _replace(theirs: Any, ours: Any) -> None:
    """In every module that has imported it. Those to come take it from one of these."""
    for name, module in [*sys.modules.items()]:
        has_it = name.startswith("vllm.") and vars(module).get(theirs.__name__) is theirs
        if has_it and module not in _NARROW:
            setattr(module, theirs.__name__, ours)


def _keep_global_scales(scheme: Any, name: str, divides: bool) -> None:
    process = scheme.process_weights_after_loading

    @functools.wraps(process)
    def process_weights_after_loading(self: Any, layer: Any) -> None:
        if isinstance(self.kernel, FlyNvFp4Kernel):
            scales = getattr(layer, name).data.float()
            self.kernel.keep_global_scales(layer, 1 / scales if divides else scales)
        process(self, layer)

    scheme.process_weights_after_loading = process_weights_after_loading


def _scheme_of(
    choose: Any, config: Any, weight_quant: Any, input_quant: Any, *more: Any, **options: Any
) -> Any:
    """vLLM asks for MXFP4 activations even where compressed-tensors' settings name none."""
    scheme = choose(config, weight_quant, input_quant, *more, **options)
    if input_quant is None and isinstance(getattr(scheme, "kernel", None), FlyMxFp4Kernel):
        scheme.kernel.mode = None
    return scheme


def _accept_more_gptq() -> None:
    """vLLM refuses an act-order, zero points and 2 or 3 bits in the settings, and other widths and
    sizes of group in each layer."""
    read, choose = AutoGPTQConfig.from_config.__func__, AutoGPTQConfig.get_quant_method

    def from_config(kind: type, settings: dict[str, Any]) -> Any:
        with contextlib.suppress(ValueError):
            return read(kind, settings)
        _announce("this checkpoint's GPTQ", None)
        return FlyGptqConfig(settings)

    def get_quant_method(config: Any, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return choose(config, layer, prefix)
        with contextlib.suppress(ValueError):
            return choose(config, layer, prefix)
        _announce("some GPTQ", None)
        ours = FlyGptqConfig(config.full_config)
        ours.modules_in_block_to_quantize = config.modules_in_block_to_quantize
        ours.packed_modules_mapping = config.packed_modules_mapping
        return ours.get_quant_method(layer, prefix)

    AutoGPTQConfig.from_config = classmethod(from_config)
    AutoGPTQConfig.get_quant_method = get_quant_method


def _offer_awq() -> None:
    choose = AutoAWQConfig.get_quant_method

    def get_quant_method(config: Any, layer: Any, prefix: str) -> Any:
        theirs = choose(config, layer, prefix)
        may = _takes_all and not _user_chose("mixed_precision")
        if not (may and isinstance(theirs, AutoAWQLinearMethod)):
            return theirs
        _announce("AWQ", type(theirs))
        return FlyAwqMethod(config)

    AutoAWQConfig.get_quant_method = get_quant_method


def _offer_experts() -> None:
    # Its imports are not in every release.
    from fly_torch._integrations.vllm import experts

    choose = RoutedExperts._get_quant_method

    def get_quant_method(layer: Any, *arguments: Any) -> Any:
        ask, theirs, refusal = functools.partial(choose, layer, *arguments), None, None
        if not experts.can_serve(layer):
            return ask()
        try:
            theirs = ask()
        except (NotImplementedError, ValueError) as error:
            refusal = error
        is_wanted = refusal or experts.is_slow(theirs) or (_takes_all and experts.is_wide(theirs))
        if is_wanted and (ours := experts.our_method(ask)):
            _announce(f"{type(ours).__name__}'s expert", getattr(theirs, "experts_cls", None))
            return ours
        if refusal:
            raise refusal
        return theirs

    RoutedExperts._get_quant_method = get_quant_method
    for select, stand_in in experts.SELECTORS.items():
        _replace(select, stand_in)


def install(takes_all: bool, is_newest: bool) -> None:
    global _takes_all
    _takes_all = takes_all
    if linear.choose_mp_linear_kernel is _choose_integer:
        return
    _replace(choose_mp_linear_kernel, _choose_integer)
    _replace(init_nvfp4_linear_kernel, _init_nvfp4)
    for name, init, ours in (
        ("mxfp4", init_mxfp4_linear_kernel, FlyMxFp4Kernel),
        ("mxfp6", init_mxfp6_linear_kernel, FlyMxFp6Kernel),
    ):
        register_linear_kernel(ours, current_platform._enum, name)
        _replace(init, functools.partial(_init_mx, name, init, ours))
    for scheme, (name, divides) in _GLOBAL_SCALES.items():
        _keep_global_scales(scheme, name, divides)
    for method in (FlyAwqMethod, FlyGptqMethod):
        register_weight_loader_v2_supported_method(method)
    wrap_method(CompressedTensorsConfig, "_get_scheme_from_parts", _scheme_of)
    _accept_more_gptq()
    _offer_awq()
    if is_newest:
        _offer_experts()
    envs.environment_variables["FLY_TORCH_VLLM_LAYOUTS"] = lambda: ";".join(LAYOUTS)
