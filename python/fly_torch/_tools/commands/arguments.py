"""The commands' arguments. They are checked before transformers is imported, which takes long."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from fly_torch._formats import FORMATS
from fly_torch._nn.activations import CHECKPOINT
from fly_torch._ops.activations import PUBLIC_MODES


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) <= most:
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"expected a number {bounds}, but got {text}")
        return value

    return number


def _model(name: str) -> str:
    """A path that is not there must not be looked for on the hub."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".gguf":
        raise argparse.ArgumentTypeError(f"{name} is no .gguf file: give the model's folder")
    if path.exists():
        return str(path)
    if name.startswith((".", "/", "~")) or name.endswith((".gguf", "/")) or name.count("/") > 1:
        raise argparse.ArgumentTypeError(f"there is no file or folder {name}")
    return name


def _text(text: str) -> str:
    if any("\ud800" <= each <= "\udfff" for each in text):
        raise argparse.ArgumentTypeError("it has bytes that are no text in your locale's encoding")
    return text


def _add_command(commands: Any, name: str, help: str, gpus: list[str]) -> Callable[..., Any]:
    add: Callable[..., Any] = commands.add_parser(name, help=help, description=help).add_argument
    add("model", metavar="MODEL", type=_model, help="a hub name, a folder or a GGUF file")
    add("--gguf-file", metavar="NAME", help="the GGUF file to take from a repository")
    add("--revision", help="a repository's branch, tag or commit")
    add("--subfolder", help="the model's folder within MODEL")
    add("--tokenizer", metavar="NAME", help="a hub name or a folder, if MODEL has none")
    add(
        "--device",
        type=lambda device: "cuda:0" if device == "cuda" else device,
        choices=["cpu", *gpus],
        default=[*gpus, "cpu"][0],
        help="default: %(default)s",
    )
    add(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="of activations and dense weights (default: the model's own)",
    )
    add(
        "--activations",
        metavar="MODE",
        # `quantize` takes dense models, which have no scheme of their own.
        choices=PUBLIC_MODES if name == "quantize" else [*PUBLIC_MODES, CHECKPOINT],
        help="quantise the inputs of packed layers: one of %(choices)s",
    )
    add("--traceback", action="store_true", help="show where an error arose")
    return add


def add_model_commands(commands: Any, gpus: list[str]) -> None:
    add = _add_command(commands, "generate", "answer or continue a prompt", gpus)
    add("--prompt", required=True, type=_text)
    add("--system", type=_text, help="a system message, for a model with a chat template")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--max-new-tokens", metavar="N", type=_number(int, 1), default=256, help="default: 256")
    add("--temperature", metavar="T", type=_number(float, 0), default=0, help="default: 0, greedy")
    add("--top-p", metavar="P", type=_number(float, 0, 1), help="with a --temperature")
    add("--seed", type=_number(int, 0, 2**64 - 1), help="with a --temperature")
    add("--no-compile", action="store_true", help="start sooner, and generate more slowly")

    add = _add_command(commands, "quantize", "pack a model's weights, and save it", gpus)
    formats = [name for name, each in FORMATS.items() if each.encode]
    add("--format", metavar="F", required=True, choices=formats, help="one of %(choices)s")
    add("--output", metavar="DIR", required=True, type=Path, help="a new or empty folder")
    add("--skip", metavar="PATTERN", action="append", default=[], help="layers to leave dense")
    add("--embeddings", action="store_true", help="pack embeddings too, and a tied head")

    add = _add_command(commands, "tune", "find a model's fastest kernels for your GPU", gpus)
    add("--batch", metavar="N", nargs="+", type=_number(int, 1), default=[1], help="default: 1")

    add = _add_command(commands, "perplexity", "measure how well a model predicts a text", gpus)
    add("--text", metavar="FILE", required=True, type=Path)
    add("--encoding", default="utf-8-sig", help="default: UTF-8")
    add("--context", metavar="N", type=_number(int, 2), help="tokens in a window (default: 2048)")
    add("--max-tokens", metavar="N", type=_number(int, 2), help="score only the text's first N")
