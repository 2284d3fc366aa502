"""`python -m fly_torch info`."""

import argparse
import platform

import torch

from fly_torch import __version__, _native


def _describe(runtime: str, ordinal: int) -> str:
    try:
        device = _native.request("device", runtime=runtime, ordinal=ordinal)
    except RuntimeError as error:
        return f"unusable: {error}"
    return f"{device['description']} ({device['chip']})"


def _print_info() -> None:
    info = _native.request("info")
    rows = {
        "fly-torch": f"{__version__} (build {info['build'][:12]})",
        "LLVM/MLIR": info["llvm"],
        "torch": torch.__version__,
        "Python": platform.python_version(),
        "device cpu": f"{_describe('cpu', 0)}, {torch.get_num_threads()} threads",
    }
    for ordinal in range(torch.cuda.device_count()):
        rows[f"device cuda:{ordinal}"] = _describe("hip" if torch.version.hip else "cuda", ordinal)
    rows["targets"] = ", ".join(info["chips"])
    rows["cache"] = info["cache"] or "none: set FLY_TORCH_CACHE"
    for label, value in rows.items():
        print(f"{label:<15}{value}")


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fly_torch")
    commands = parser.add_subparsers(required=True, metavar="command")
    info = commands.add_parser("info", help="print versions, devices and the cache's place")
    info.set_defaults(run=_print_info)
    parser.parse_args().run()


if __name__ == "__main__":
    _main()
