"""`python -m fly_torch info`: versions, devices and the cache's place."""

import platform

import torch

from fly_torch import _C


def _describe(runtime: str, ordinal: int) -> str:
    try:
        device = _C.device(runtime, ordinal)
    except RuntimeError as error:
        return f"unusable: {error}"
    sizes = f", {device.processors} units, {device.shared_bytes >> 10} KiB for a block"
    return f"{device.description} ({device.chip}{sizes if device.processors else ''})"


def info(version: str) -> str:
    rows = {
        "fly-torch": f"{version} (build {_C.build_id()[:12]})",
        "LLVM/MLIR": _C.llvm_version(),
        "torch": torch.__version__,
        "GPU runtime": f"HIP {torch.version.hip}"
        if torch.version.hip
        else torch.version.cuda and f"CUDA {torch.version.cuda}",
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "device cpu": f"{_describe('cpu', 0)}, {torch.get_num_threads()} threads",
    }
    for ordinal in range(torch.cuda.device_count()):
        rows[f"device cuda:{ordinal}"] = _describe("hip" if torch.version.hip else "cuda", ordinal)
    rows["targets"] = ", ".join(_C.chips())
    rows["cache"] = _C.cache_folder() or "none: set FLY_TORCH_CACHE"
    return "".join(f"{label:<15}{value}\n" for label, value in rows.items() if value)
