"""`python -m fly_torch`."""

import argparse
import importlib
import logging
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from fly_torch import __version__
from fly_torch._tools.commands.arguments import Parser, add_model_commands
from fly_torch._tools.info import info


def _parser() -> Parser:
    gpus = [f"cuda:{ordinal}" for ordinal in range(torch.cuda.device_count())]
    parser = Parser(prog="python -m fly_torch")
    commands = parser.add_subparsers(required=True, metavar="command", dest="command")
    commands.add_parser("info", help="print versions, devices and the cache's place")
    check = commands.add_parser("check", help="check values and speed, and write a report")
    check.add_argument("--device", choices=["cpu", *gpus], default=[*gpus, "cpu"][0])
    check.add_argument("--output", type=Path, default=Path("fly-torch-check.txt"))
    add_model_commands(commands, gpus)
    return parser


def _check(parser: Parser, options: argparse.Namespace) -> int:
    # It is slow to import.
    from fly_torch._tools.check import write_report

    try:
        return 0 if write_report(options.device, options.output, info(__version__)) else 1
    except OSError as error:
        parser.error(f"cannot write the report: {error}")


def _say(kind: str, message: object) -> None:
    """On one line. What follows a blank line in a library's message is general advice."""
    print(f"{kind}:", *str(message).strip().partition("\n\n")[0].split(), file=sys.stderr)


def _show_warning(message: object, *_: Any, **_more: Any) -> None:
    text = str(message).replace("`embeddings=True`", "--embeddings")
    _say("warning", text.replace("`skip`", "--skip"))


def _describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"this command needs {error.name}: install fly-torch[models]"
    if isinstance(error, (ValueError, OSError)) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _run_on_model(options: argparse.Namespace) -> int:
    # Where torchao is installed, importing transformers logs lines that are not for its users.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    # Unwinding removes what is half written.
    earlier = signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            importlib.import_module(f"fly_torch._tools.commands.{options.command}").run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would report the same again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if options.traceback:
            raise
        _say("error", _describe(error))
        return 1
    finally:
        signal.signal(signal.SIGTERM, earlier)
    return 0


def _main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "info":
        print(info(__version__), end="")
        return 0
    if options.device != "cpu":
        torch.cuda.set_device(options.device)
    return _check(parser, options) if options.command == "check" else _run_on_model(options)


if __name__ == "__main__":
    sys.exit(_main())
