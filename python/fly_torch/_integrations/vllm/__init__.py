"""The plugin that vLLM finds through `vllm.general_plugins`. Nothing else imports it."""

import multiprocessing
import os
import platform
import warnings

# We replace some of vLLM's private names, so each release is read and tested before it joins.
RELEASES = ("0.32", "0.33", "0.34", "0.35", "0.36")
SWITCH = "FLY_TORCH_VLLM"
_MODES = ("auto", "all", "off")


def _stand_aside(reason: str) -> None:
    # vLLM's other processes load the plugin too.
    if multiprocessing.parent_process() is None:
        warnings.warn(f"fly-torch leaves every layer to vLLM: {reason}", stacklevel=3)


def register() -> None:
    mode = os.environ.get(SWITCH) or "auto"
    if mode not in _MODES:
        raise ValueError(f"expected {SWITCH} to be {' or '.join(_MODES)}, but got {mode!r}")
    if mode == "off":
        return None
    import vllm

    # A development build is numbered after the last release, whatever has changed since.
    release = ".".join(vllm.__version__.split(".")[:2])
    if release not in RELEASES or ".dev" in vllm.__version__:
        known = f"{RELEASES[0]} to {RELEASES[-1]}"
        return _stand_aside(f"it knows vLLM {known}, and this is {vllm.__version__}")
    from vllm import envs
    from vllm.platforms import current_platform

    is_x86 = current_platform.is_cpu() and platform.machine() == "x86_64"
    if not (is_x86 or current_platform.is_cuda_alike()):
        return _stand_aside(f"it has no kernels for {type(current_platform).__name__}")
    if envs.VLLM_BATCH_INVARIANT:
        return _stand_aside("VLLM_BATCH_INVARIANT is set, and its sums depend on the batch")
    try:
        from fly_torch._integrations.vllm.selection import install
    except (ImportError, AttributeError) as error:
        return _stand_aside(f"this build of vLLM {vllm.__version__} differs: {error}")
    install(takes_all=mode == "all", is_newest=release == RELEASES[-1])
    # vLLM hashes this table into the key of its compiled graphs, and copies its names to workers.
    envs.environment_variables[SWITCH] = lambda: mode
    return None
