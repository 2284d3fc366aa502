"""`python -m fly_torch info` and `python -m fly_torch check`."""

import argparse
import sys
from pathlib import Path

import torch

from fly_torch import __version__
from fly_torch._tools.info import info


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
        print(info(__version__), end="")
        return 0
    # It is slow to import.
    from fly_torch._tools.check import write_report

    if options.device != "cpu":
        torch.cuda.set_device(options.device)
    try:
        return 0 if write_report(options.device, options.output, info(__version__)) else 1
    except OSError as error:
        parser.error(f"cannot write the report: {error}")


if __name__ == "__main__":
    sys.exit(_main())
