"""The runtime and, through it, the compiler (csrc/python). Slow functions release the GIL."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

class Layout:
    """With no dtype it is a bare address."""

    def __init__(
        self,
        address: int,
        dtype: str | None = None,
        sizes: Sequence[int] = (),
        strides: Sequence[int] = (),
    ) -> None: ...

class Device:
    chip: str
    target: str
    description: str
    processors: int
    shared_bytes: int

def device(runtime: str, ordinal: int) -> Device: ...
def cache_folder() -> str: ...
def launch_count() -> int: ...
def read_dlpack(capsule: object) -> tuple[Layout, int, int, bool]: ...

class Listing:
    name: str
    llvm: str
    assembly: str
    binary: bytes
    threads: int
    item_size: int
    turn_size: int
    lane_registers: int
    most_waves: int
    shared: int
    def work(self, sizes: Sequence[int]) -> int: ...

class TextKernel:
    name: str
    written: list[bool]
    def launch(
        self,
        layouts: Sequence[Layout],
        numbers: Sequence[int],
        device: Device,
        chip: str,
        stream: int,
    ) -> None: ...

def build_id() -> str: ...
def llvm_version() -> str: ...
def chips() -> list[str]: ...
def check_chip(chip: str) -> None: ...
def compile(kernel: str, chip: str) -> Listing: ...
def keep_variant(kernel: str, chip: str, variant: int) -> None: ...
def parse_kernel(text: str) -> TextKernel: ...

class Example:
    def __init__(
        self, layouts: Sequence[Layout], sizes: Sequence[int], general: bool = False
    ) -> None: ...

class FusedStep:
    description: str
    inputs: list[tuple[int, int]]
    symbols: list[int]
    shape: list[Any]
    ids: list[int]
    replaces: list[int]
    sources: list[int]
    targets: list[int]

class FusedGraph:
    steps: list[FusedStep]
    reasons: dict[int, str]

class Output:
    dtype: str
    shape: list[Any]
    order: list[int]

class Interface:
    device: str
    size_count: int
    outputs: list[Output]
    target_count: int
    has_product: bool

class Source:
    text: str
    located: str
    sizes: list[int]

class Sources:
    kernels: list[Source]
    unfused: bool
    workspace: list[int]
    parts: list[tuple[str, list[int]]]

class FirstInput:
    dtype: str
    sizes: list[int]
    strides: list[int]
    is_host_scalar: bool

class FirstCall:
    description: str
    inputs: list[FirstInput]
    numbers: list[int]
    kernels: list[str]

def fuse(module: str) -> FusedGraph: ...
def interface_of(description: str) -> Interface: ...
def on_device(description: str, device: str, host_scalars: Sequence[int]) -> str: ...
def reordered(description: str, order: Sequence[int]) -> str: ...
def attends(chip: str, dtype: str, queries: int, depth: int, columns: int) -> bool: ...
def with_variant(description: str, sizes: Sequence[int], variant: int) -> str: ...
def sources_of(description: str, chip: str, example: Example) -> Sources: ...
def products_built(chip: str) -> list[FirstCall]: ...
def build_executable(description: str, chip: str, examples: Sequence[Example]) -> bytes: ...

class TensorArgument:
    dtype: torch.dtype
    device: str
    sizes: list[int]
    strides: list[int]

class Operand:
    def __init__(
        self, slot: int, is_whole: bool, sizes: Sequence[int], strides: Sequence[int], offset: int
    ) -> None: ...

class Step:
    def __init__(
        self, description: str, inputs: Sequence[Operand], numbers: Sequence[int]
    ) -> None: ...

class Program:
    def __init__(
        self, is_plain: bool, steps: Sequence[Step], outputs: Sequence[Operand], fault: str
    ) -> None: ...

def load_ops() -> None: ...
def set_planner(planner: Callable[[str, list[Any]], Program]) -> None: ...
def call_keeping_error(kernel: Callable[..., Any], stand_in: Any, *arguments: Any) -> Any: ...
