"""`python -m fly_torch info` and `python -m fly_torch check`."""

import argparse
import platform
import sys
from pathlib import Path

import torch

from fly_torch import _C, __version__


def _describe(runtime: str, ordinal: int) -> str:
    try:
        device = _C.device(runtime, ordinal)
    except RuntimeError as error:
        return f"unusable: {error}"
    return f"{device.description} ({device.chip})"


def _info() -> str:
    rows = {
        "fly-torch": f"{__version__} (build {_C.build_id()[:12]})",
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


def _check(device: str, path: Path) -> int:
    from fly_torch._tools.check import check

    with path.open("w") as report:

        def write(text: str) -> None:
            for stream in (report, sys.stdout):
                print(text, end="", file=stream, flush=True)

        write(_info())
        passed = check(device, write)
    print(f"This report is in {path}.")
    return 0 if passed else 1


def _main() -> int:
    gpus = [f"cuda:{ordinal}" for ordinal in range(torch.cuda.device_count())]
    parser = argparse.ArgumentParser(prog="python -m fly_torch")
    commands = parser.add_subparsers(required=True, metavar="command", dest="command")
    commands.add_parser("info", help="print versions, devices and the cache's place")
    check = commands.add_parser("check", help="check values and speed, and write a report")
    check.add_argument("--device", choices=["cpu", *gpus], default=[*gpus, "cpu"][0])
    check.add_argument("--output", type=Path, default=Path("fly-torch-check.txt"))
    options = parser.parse_args()
    if options.command == "info":
        print(_info(), end="")
        return 0
    if options.device != "cpu":
        torch.cuda.set_device(options.device)
    try:
        return _check(options.device, options.output)
    except OSError as error:
        parser.error(f"cannot write the report: {error}")


if __name__ == "__main__":
    sys.exit(_main())
